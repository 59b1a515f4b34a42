"""The way in: from a corpus's name to its token cache, which is built once and then reused."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from filelock import FileLock, Timeout

from xla_mlm import console
from xla_mlm.corpus import documents, folders, storage
from xla_mlm.corpus.build import build
from xla_mlm.corpus.cache import TokenCache
from xla_mlm.corpus.encoder import Encoder
from xla_mlm.corpus.formats import dataset, tfrecord
from xla_mlm.corpus.ledger import FORMAT_VERSION, LEDGER, Ledger
from xla_mlm.corpus.reading import Corpus, read_documents, resolve
from xla_mlm.corpus.settings import CorpusSettings
from xla_mlm.corpus.sources import is_pipe
from xla_mlm.corpus.writer import CacheWriter
from xla_mlm.errors import UserError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["CorpusSettings", "cache_root", "count_shared", "has_split", "is_pipe", "open_corpus", "read_documents"]


def cache_root(cache_dir: str | None) -> Path:
    return Path(cache_dir or os.environ.get("XLA_MLM_CACHE") or "~/.cache/xla-mlm").expanduser()


def open_corpus(settings: CorpusSettings, tokenizer: PreTrainedTokenizerBase) -> TokenCache:
    """Any number of processes and threads may ask at once: one builds, and the others wait for it."""
    asked = time.time()
    settings = resolve(settings)
    encoder = Encoder(tokenizer, settings.rare_residues_to_x)
    if folder := prepared_folder(settings):
        return _open_prepared(folder, settings, encoder)
    corpus = Corpus(settings)
    key = cache_key(corpus, encoder)
    tokens = cache_root(settings.cache_dir) / "tokens"
    if key is None:
        return _open_unrepeatable(corpus, encoder, tokens)
    with locked(tokens / key):
        ledger = tokens / key / LEDGER
        # What another replica built while this one waited is fresh enough.
        if settings.overwrite_cache and ledger.exists() and ledger.stat().st_mtime < asked:
            shutil.rmtree(tokens / key)
        return finish_cache(tokens / key, key, corpus, encoder)


def has_split(settings: CorpusSettings, split: str) -> bool:
    """Whether the corpus brings a split of this name. Plain files bring none."""
    settings = resolve(settings)
    if settings.dataset_name:
        return split in dataset.splits(settings)
    paths = [storage.normalise(source) for source in settings.sources]
    return bool(paths) and all(storage.is_folder(path) and split in folders.splits(path) for path in paths)


def prepared_folder(settings: CorpusSettings) -> str | None:
    """The split's folder, if the corpus is one that `xla-mlm prepare` made."""
    if len(settings.sources) != 1 or not storage.is_folder(path := storage.normalise(settings.sources[0])):
        return None
    folder = folders.split_folder(path, settings.split)
    return folder if folders.is_prepared(folder) else None


def cache_key(corpus: Corpus, encoder: Encoder) -> str | None:
    """A digest of everything that decides the tokens; None for input whose content cannot be known beforehand."""
    settings = corpus.settings
    shard_folders = {os.path.dirname(file.path) or "." for file in corpus.files if file.path.endswith(".tfrecord")}
    for folder in sorted(shard_folders):
        if storage.is_folder(folder) and (manifest := tfrecord.read_manifest(folder)):
            _check_tokenizer(folder, manifest.get("tokenizer_name"), manifest.get("tokenizer_fingerprint"), encoder)
    content = corpus.identity(cache_root(settings.cache_dir) / "digests")
    if content is None:
        return None
    facts = [FORMAT_VERSION, documents.BLOCK_BYTES, content, encoder.vocabulary.fingerprint, encoder.rules]
    facts += [settings.text_column_name, settings.rare_residues_to_x, settings.limit]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """The sole right to write a folder. A failure to write is explained."""
    try:
        directory.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(directory.with_name(f".{directory.name}.lock"))
        try:
            lock.acquire(timeout=5)
        except Timeout:
            console.say(f"Waiting for the process that is writing {directory}")
            lock.acquire()
        try:
            yield
        finally:
            lock.release()
    except OSError as error:
        raise UserError(
            f"Cannot write to {directory.parent}: {error.strerror or error}. Make room there, or choose another "
            "folder (--cache_dir moves the cache)."
        ) from error


def finish_cache(directory: Path, key: str | None, corpus: Corpus, encoder: Encoder) -> TokenCache:
    """Open the cache in a locked folder, after building it or the rest of it if need be."""
    name = corpus.settings.name
    ledger = Ledger.read(directory)
    if ledger is None or key is None or ledger.key != key:
        shutil.rmtree(directory, ignore_errors=True)
        fingerprint = encoder.vocabulary.fingerprint
        ledger = Ledger(key or "", encoder.name, fingerprint, encoder.id_type.name, encoder.rare_residues_to_x)
    if ledger.fingerprint is None:
        kept = sum(ledger.shard_documents)
        console.say(f"Tokenising {name}" + (f", carrying on after {kept:,} finished documents" if kept else ""))
        try:
            build(corpus, encoder, CacheWriter(directory, ledger))
        except BaseException:
            if key is None or not ledger.shard_documents:  # Nothing that a later run could use.
                shutil.rmtree(directory, ignore_errors=True)
            raise
    return TokenCache(directory, name)


def _open_unrepeatable(corpus: Corpus, encoder: Encoder, tokens: Path) -> TokenCache:
    """A pipe is read every time. Its result is stored under what it turned out to hold, and so only once."""
    scratch = tokens / uuid.uuid4().hex
    with locked(scratch):
        built = finish_cache(scratch, None, corpus, encoder)
    scratch.with_name(f".{scratch.name}.lock").unlink(missing_ok=True)
    directory = tokens / built.fingerprint
    with locked(directory):
        shutil.rmtree(directory, ignore_errors=True)  # Whoever has it mapped keeps what they mapped.
        scratch.rename(directory)
        return TokenCache(directory, built.name)


def _open_prepared(folder: str, settings: CorpusSettings, encoder: Encoder) -> TokenCache:
    ledger = Ledger.read(folder)
    assert ledger is not None
    _check_tokenizer(folder, ledger.tokenizer_name, ledger.tokenizer_fingerprint, encoder)
    refused = {
        "--rare_residues_to_x": settings.rare_residues_to_x and not ledger.rare_residues_to_x,
        "--limit": settings.limit is not None,
    }
    for flag in (flag for flag, is_refused in refused.items() if is_refused):
        raise UserError(
            f"{folder} was prepared without {flag}. Leave the flag out, or prepare the corpus again with it."
        )
    if settings.text_column_name:
        console.warn(f"{folder} is already tokenised, so --text_column_name does not apply to it.")
    if not storage.is_url(folder):
        if settings.overwrite_cache:
            console.warn(f"{folder} is a prepared corpus, which --overwrite_cache leaves as it is.")
        return TokenCache(Path(folder), folder)
    if ledger.fingerprint is None:
        raise UserError(f"{folder} is unfinished. Finish `xla-mlm prepare`, then copy the folder again.")
    directory = cache_root(settings.cache_dir) / "fetched" / xxhash.xxh3_128_hexdigest(repr(ledger).encode())
    with locked(directory):
        if settings.overwrite_cache or not (directory / LEDGER).exists():
            _fetch(folder, directory)
            ledger.write(directory)  # Last, as the sign that the copy is whole.
        return TokenCache(directory, folder)


def _fetch(folder: str, directory: Path) -> None:
    """Memory-mapping needs the files on a local disk."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    files = [file for file in storage.files_under(folder) if not file.path.endswith(LEDGER)]
    console.say(f"Fetching {folder}")
    with console.progress("Fetching", sum(file.size or 0 for file in files), "B") as advance:
        for file in files:
            storage.download(file.path, str(directory / os.path.basename(file.path)))
            advance(file.size or 0)


def _check_tokenizer(folder: str, name: str | None, fingerprint: str | None, encoder: Encoder) -> None:
    if fingerprint != encoder.vocabulary.fingerprint:
        raise UserError(
            f"{folder} was prepared with another tokenizer ({name}) than this one ({encoder.name}), so its ids would "
            "mean other tokens. Use that tokenizer, or prepare the corpus again with this one."
        )


def count_shared(train: TokenCache, held_out: TokenCache) -> int:
    """How many held-out documents also occur in training."""
    distinct, repeats = np.unique(held_out.hashes, return_counts=True)
    if not len(distinct):
        return 0
    seen = np.zeros(len(distinct), bool)
    for start in range(0, len(train), 1 << 20):  # In pieces, so that memory does not grow with the training set.
        hashes = np.sort(train.hashes[start : start + (1 << 20)])
        places = np.searchsorted(distinct, hashes).clip(max=len(distinct) - 1)
        seen[places[distinct[places] == hashes]] = True
    return int(repeats[seen].sum())
