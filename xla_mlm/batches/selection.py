"""Which documents of a corpus a plan covers."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from xla_mlm.batches.padding import CHUNK
from xla_mlm.corpus.cache import TokenCache


@dataclass(frozen=True)
class Selection:
    """One side of a split by content hash, so that duplicates never straddle it; then the first `limit`."""

    held_out_percent: float = 0.0
    held_out: bool = False
    limit: int | None = None


def select(cache: TokenCache, selection: Selection) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the chosen documents and their lengths, a bounded number at a time."""
    if selection.held_out_percent:
        # A corpus too small for the percentage still holds its lowest hash out.
        highest = np.uint64(max(int(2**64 * selection.held_out_percent / 100), int(cache.hashes.min())))
    left = len(cache) if selection.limit is None else selection.limit
    for start in range(0, len(cache), CHUNK):
        lengths = cache.lengths[start : start + CHUNK]
        chosen = lengths > 0
        if selection.held_out_percent:
            chosen &= (cache.hashes[start : start + CHUNK] <= highest) == selection.held_out
        places = np.flatnonzero(chosen)[:left]
        left -= len(places)
        if len(places):
            yield places + start, lengths[places].astype(np.int64)
