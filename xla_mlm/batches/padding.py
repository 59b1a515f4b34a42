"""How much of a corpus's rows would be padding, from its lengths alone."""

import numpy as np

from xla_mlm.batches.packing import pack

CHUNK = 1 << 20


def length_histogram(lengths: np.ndarray, longest: int) -> np.ndarray:
    """Documents by length. The last bin takes those that are `longest` or longer."""
    histogram = np.zeros(longest + 1, np.int64)
    for start in range(0, len(lengths), CHUNK):
        histogram += np.bincount(np.minimum(lengths[start : start + CHUNK], longest), minlength=longest + 1)
    return histogram


def padding_of_histogram(histogram: np.ndarray, block_size: int, special_tokens: int, packing: bool) -> float:
    """The share of padding when long documents are truncated."""
    room = block_size - special_tokens
    cut = np.append(histogram[:room], histogram[room:].sum())
    cut[0] = 0
    rows = sum(pattern.rows for pattern in pack(cut, block_size, special_tokens)) if packing else int(cut.sum())
    return 1 - int(cut @ (np.arange(len(cut)) + special_tokens)) / (rows * block_size) if rows else 0.0


def padding_fraction(lengths: np.ndarray, block_size: int, special_tokens: int, packing: bool) -> float:
    return padding_of_histogram(length_histogram(lengths, block_size), block_size, special_tokens, packing)
