"""The way in: from a corpus's name to its token cache, which is built once and then reused."""

from __future__ import annotations

import json
import os
import shutil
import uuid
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import xxhash
from filelock import FileLock

from xla_mlm import console
from xla_mlm.corpus.build import build, core_count
from xla_mlm.corpus.cache import TokenCache
from xla_mlm.corpus.encoder import Encoder
from xla_mlm.corpus.ledger import FORMAT_VERSION, Ledger
from xla_mlm.corpus.reading import read_documents, read_file
from xla_mlm.corpus.settings import CorpusSettings
from xla_mlm.corpus.sources import find_files
from xla_mlm.corpus.writer import CacheWriter

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

__all__ = ["CorpusSettings", "cache_root", "count_shared", "has_split", "open_corpus", "read_documents"]


def cache_root(cache_dir: str | None) -> Path:
    return Path(cache_dir or os.environ.get("XLA_MLM_CACHE") or "~/.cache/xla-mlm").expanduser()


def open_corpus(settings: CorpusSettings, tokenizer: PreTrainedTokenizerBase) -> TokenCache:
    encoder = Encoder(tokenizer, settings.rare_residues_to_x)
    root = cache_root(settings.cache_dir)
    files = find_files(settings.sources)
    content = [file.identity(root / "digests") or uuid.uuid4().hex for file in files]
    facts = [FORMAT_VERSION, content, encoder.vocabulary.fingerprint, encoder.rules, settings.rare_residues_to_x]
    key = xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())
    directory = root / "tokens" / key
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        ledger = Ledger.read(directory)
        if ledger is None or settings.overwrite_cache:
            shutil.rmtree(directory, ignore_errors=True)
            ledger = Ledger(key, encoder.name, encoder.vocabulary.fingerprint, encoder.id_type.name)
        if ledger.fingerprint is None:
            console.say(f"Tokenising {settings.name}")
            blocks = (block for file in files for block in read_file(file, settings))
            size = sum(file.size or 0 for file in files) or None
            writer = CacheWriter(directory, ledger)
            build(blocks, size, encoder, writer, settings.name, settings.workers or core_count())
        return TokenCache(directory, settings.name)


def has_split(settings: CorpusSettings, split: str) -> bool:
    """Whether the corpus brings a split of this name. Plain files bring none."""
    return False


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
