"""Makes a row plan in bounded memory, and keeps it for the next run."""

import json
import shutil
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock

from xla_mlm.batches.packing import Pattern, one_a_row, pack
from xla_mlm.batches.padding import length_histogram
from xla_mlm.batches.plan import Layout, PlanTotals, RowPlan
from xla_mlm.batches.ragged import starts_of, unroll
from xla_mlm.batches.selection import Selection, select
from xla_mlm.corpus.cache import TokenCache

# Part of the key, so a plan of another version is made again rather than misread.
FORMAT_VERSION = 1
_LONGEST_COUNTED = 8192


def open_plan(cache: TokenCache, selection: Selection, layout: Layout, root: Path) -> RowPlan:
    recipe = json.dumps([FORMAT_VERSION, cache.fingerprint, asdict(selection), asdict(layout)])
    directory = root / "plans" / xxhash.xxh3_128_hexdigest(recipe.encode())
    directory.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            partial = directory.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            (partial / "totals.json").write_text(json.dumps(asdict(_write(cache, selection, layout, partial))))
            partial.rename(directory)
    return RowPlan(directory, cache, layout, PlanTotals(**json.loads((directory / "totals.json").read_text())))


def _write(cache: TokenCache, selection: Selection, layout: Layout, directory: Path) -> PlanTotals:
    histogram = np.zeros(max(_LONGEST_COUNTED, layout.block_size) + 1, np.int64)
    tokens = 0
    for _, lengths in select(cache, selection):
        histogram += length_histogram(lengths, len(histogram) - 1)
        tokens += int(lengths.sum())
    np.save(directory / "histogram.npy", histogram)
    documents = int(histogram.sum())
    if not documents:
        return PlanTotals(0, 0, 0, 0, 0, 0)
    if layout.kind == "joined":
        stream = _write_joined(cache, selection, layout, directory, documents)
        rows = -(-stream // layout.room)
        return PlanTotals(documents, tokens, 0, 0, rows, stream + rows * layout.special_tokens)
    pieces = _write_pieces(cache, selection, layout, directory)
    patterns = pack(pieces, layout.block_size, layout.special_tokens) if layout.kind == "packed" else one_a_row(pieces)
    _write_patterns(patterns, pieces, directory)
    kept = int(pieces @ np.arange(len(pieces)))
    return PlanTotals(
        documents=documents,
        tokens=tokens,
        long_documents=int(histogram[layout.room + 1 :].sum()),
        cut_tokens=tokens - kept,
        rows=sum(pattern.rows for pattern in patterns),
        real_tokens=kept + int(pieces.sum()) * layout.special_tokens,
    )


def _new_array(directory: Path, name: str, size: int, largest: int) -> np.memmap:
    dtype = np.uint32 if largest < 2**32 else np.int64
    return np.lib.format.open_memmap(directory / f"{name}.npy", "w+", dtype, (size,))


def _write_joined(cache: TokenCache, selection: Selection, layout: Layout, directory: Path, count: int) -> int:
    """Store where each document starts in the joined stream, and return the stream's length."""
    separator = int(layout.separator_id is not None)
    stored = _new_array(directory, "documents", count, len(cache))
    offsets = _new_array(directory, "offsets", count + 1, 2**62)
    done = 0
    for documents, lengths in select(cache, selection):
        stored[done : done + len(documents)] = documents
        offsets[done + 1 : done + 1 + len(documents)] = offsets[done] + np.cumsum(lengths + separator)
        done += len(documents)
    stored.flush()
    offsets.flush()
    return int(offsets[-1]) - separator


def _pieces(cache: TokenCache, selection: Selection, layout: Layout) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield the documents, starts and lengths of the pieces that become segments."""
    for documents, lengths in select(cache, selection):
        if layout.long_documents == "split":
            whole, part = unroll(-(-lengths // layout.room))
            starts = part * layout.room
            yield documents[whole], starts, np.minimum(lengths[whole] - starts, layout.room)
        else:
            yield documents, np.zeros_like(documents), np.minimum(lengths, layout.room)


def _write_pieces(cache: TokenCache, selection: Selection, layout: Layout, directory: Path) -> np.ndarray:
    """Store the pieces sorted by length (a counting sort, on disk), and return their histogram."""
    histogram = np.zeros(layout.room + 1, np.int64)
    for *_, lengths in _pieces(cache, selection, layout):
        histogram += length_histogram(lengths, layout.room)
    stored = [_new_array(directory, "documents", int(histogram.sum()), len(cache))]
    if layout.long_documents == "split":
        stored.append(_new_array(directory, "starts", int(histogram.sum()), int(cache.lengths.max())))
    next_free = starts_of(histogram)
    for *columns, lengths in _pieces(cache, selection, layout):
        # NumPy sorts 16-bit integers by radix.
        order = np.argsort(lengths.astype(np.min_scalar_type(layout.room)), kind="stable")
        counts = length_histogram(lengths, layout.room)
        length, rank = unroll(counts)
        for array, column in zip(stored, columns, strict=False):
            array[next_free[length] + rank] = column[order]
        next_free += counts
    for array in stored:
        array.flush()
    return histogram


def _write_patterns(patterns: list[Pattern], histogram: np.ndarray, directory: Path) -> None:
    """Give each slot of each pattern a run of the sorted pieces: the pattern's nth row takes the run's nth."""
    next_free = starts_of(histogram)
    slot_pieces = []
    for pattern in patterns:
        for length in pattern.lengths:
            slot_pieces.append(next_free[length])
            next_free[length] += pattern.rows
    np.save(directory / "slot_pieces.npy", slot_pieces)
    np.save(directory / "slot_lengths.npy", [length for pattern in patterns for length in pattern.lengths])
    np.save(directory / "pattern_slots.npy", np.cumsum([0, *(len(pattern.lengths) for pattern in patterns)]))
    np.save(directory / "pattern_rows.npy", np.cumsum([0, *(pattern.rows for pattern in patterns)]))
