"""Blocks of input -> a token cache, on several threads, in order and in bounded memory."""

import os
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from xla_mlm import console
from xla_mlm.corpus import notes
from xla_mlm.corpus.documents import Block, Tokens, count_in_spans, offsets_of
from xla_mlm.corpus.encoder import Encoder
from xla_mlm.corpus.writer import CacheWriter, hash_documents
from xla_mlm.errors import UserError

T = TypeVar("T")
# Enough input to judge by, so that a wrong tokenizer is reported in seconds and not after the whole corpus.
_BLOCKS_BEFORE_JUDGING = 8
_DOCUMENTS_BEFORE_JUDGING = 1000


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def build(
    blocks: Iterable[Block], size: int | None, encoder: Encoder, writer: CacheWriter, name: str, workers: int
) -> None:
    """Threads serve because Arrow, NumPy and fast tokenizers release the GIL; and unlike a fork, they are safe
    in a process that has started XLA."""
    with console.progress("Tokenising", size, "B") as advance:
        lock = threading.Lock()

        def report(amount: int) -> None:
            with lock:
                advance(amount)

        def jobs() -> Iterator[Callable[[], tuple[Tokens, np.ndarray]]]:
            finished = writer.ledger.blocks
            for index, block in enumerate(blocks):
                if index < finished:
                    report(block.size)
                else:
                    yield lambda block=block: _tokenise(block, encoder, report)  # type: ignore[misc]

        for done, (tokens, hashes) in enumerate(_in_order(jobs(), workers), 1):
            writer.add(tokens, hashes)
            if done >= _BLOCKS_BEFORE_JUDGING and writer.counts["documents"] >= _DOCUMENTS_BEFORE_JUDGING:
                notes.check_fit(writer.counts, name, encoder.name, encoder.vocabulary.is_protein)
    if not writer.counts["documents"]:
        raise UserError(f"{name} holds no documents: it is empty or blank. Check that it is the right file.")
    notes.check_fit(writer.counts, name, encoder.name, encoder.vocabulary.is_protein)
    writer.finish()


def _in_order(jobs: Iterable[Callable[[], T]], workers: int) -> Iterator[T]:
    """Like `Executor.map`, which would read the whole input before giving its first result."""
    running: deque[Future[T]] = deque()
    pool = ThreadPoolExecutor(workers, "tokenise", console.set_main, (console.is_main(),))
    try:
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > workers:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _tokenise(block: Block, encoder: Encoder, report: Callable[[int], None]) -> tuple[Tokens, np.ndarray]:
    found = block.parse()
    assert not isinstance(found, Tokens)
    tokens = encoder.encode(found.texts, found.is_fasta)
    counts = found.counts + tokens.counts
    lengths = tokens.lengths[tokens.lengths > 0]
    counts.update(tokenless=len(tokens.lengths) - len(lengths), fasta_documents=len(lengths) * found.is_fasta)
    counts.update(_count_special(tokens.ids, lengths, encoder))
    report(block.size)
    tokens = Tokens(tokens.ids, lengths, counts)
    return tokens, hash_documents(tokens)


def _count_special(ids: np.ndarray, lengths: np.ndarray, encoder: Encoder) -> Counter[str]:
    special_ids = np.flatnonzero(encoder.vocabulary.is_special)
    special = int(np.isin(ids, special_ids.astype(ids.dtype), kind="sort").sum())
    if not special:
        return Counter()
    unknown = count_in_spans(ids == encoder.unknown_id, offsets_of(lengths))
    return Counter(
        special_tokens=special - int(unknown.sum()),
        unknown_tokens=int(unknown.sum()),
        unknown_documents=int((2 * unknown > lengths).sum()),
    )
