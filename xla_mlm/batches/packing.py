"""Best-fit-decreasing packing, worked on a histogram so that its cost does not grow with the corpus."""

import bisect
from collections import defaultdict
from typing import NamedTuple

import numpy as np


class Pattern(NamedTuple):
    """A way to fill a row, and the number of rows filled that way."""

    lengths: tuple[int, ...]
    rows: int


def one_a_row(histogram: np.ndarray) -> list[Pattern]:
    return [Pattern((int(length),), int(histogram[length])) for length in np.flatnonzero(histogram)]


def pack(histogram: np.ndarray, block_size: int, special_tokens: int) -> list[Pattern]:
    """Pack `histogram[n]` segments of n tokens, each with its special tokens, into rows."""
    by_room: dict[int, list[Pattern]] = defaultdict(list)
    rooms: list[int] = []  # Sorted; one entry for each pattern in `by_room`.

    def keep(room: int, pattern: Pattern) -> None:
        if pattern.rows:
            by_room[room].append(pattern)
            bisect.insort(rooms, room)

    for length in np.flatnonzero(histogram)[::-1].tolist():
        left, size = int(histogram[length]), length + special_tokens
        while left:
            tightest = bisect.bisect_left(rooms, size)
            if tightest < len(rooms):
                room = rooms.pop(tightest)
                lengths, rows = by_room[room].pop()
            else:
                room, lengths, rows = block_size, (), left
            each = min(room // size, left)
            filled = min(rows, left // each)
            keep(room - each * size, Pattern(lengths + (length,) * each, filled))
            if lengths:
                keep(room, Pattern(lengths, rows - filled))
            left -= each * filled
    return [pattern for room in sorted(by_room) for pattern in by_room[room]]
