"""Dropout whose masks are computed from each row's key, not drawn from a generator.

The masks are then the same on any number of devices, after a resume and when a layer is recomputed. They are
also cheap: three integer operations an element, which XLA fuses into their users, instead of stored random bits.
"""

import math

import torch
from torch import Tensor

from xla_mlm.batches import keys


class Noise:
    """The dropout masks of one batch. `row_keys` is None when nothing is to be dropped."""

    def __init__(self, row_keys: Tensor | None) -> None:
        self._row_keys = row_keys

    @property
    def active(self) -> bool:
        return self._row_keys is not None

    def keep(self, shape: torch.Size, rate: float, site: int) -> Tensor:
        """Which elements of a [rows, ..., columns] tensor survive. Each place in the model has its own `site`."""
        assert self._row_keys is not None
        rows, *middle, columns = shape
        # Two small tables of well-mixed words, one for lines and one for columns; the product makes their XOR,
        # which alone would cancel round any rectangle, non-linear.
        lines = self._words(math.prod(middle), 2 * site).view(rows, *middle, 1)
        across = self._words(columns, 2 * site + 1).view(rows, *[1] * len(middle), columns)
        mixed = (lines ^ across) * _word(0x9E3779B1, lines)
        return mixed >= _word(2**31 + min(round(rate * 2**32), 2**32 - 1), lines)

    def drop(self, values: Tensor, rate: float, site: int) -> Tensor:
        if not (rate and self.active):
            return values
        # Scaled in fp32, because bf16 cannot hold 1 / (1 - rate) closely enough.
        scaled = values.float() * (1 / (1 - rate))
        return torch.where(self.keep(values.shape, rate, site), scaled, 0.0).to(values.dtype)

    def _words(self, count: int, stream: int) -> Tensor:
        assert self._row_keys is not None
        like = self._row_keys
        offset, stride = (int(word) for word in keys.key(stream, [0, 1]))
        counter = torch.arange(count, dtype=torch.int32, device=like.device)
        words = (like ^ _word(offset, like))[:, None] + counter * _word(stride | 1, like)
        # MurmurHash3's finaliser. torch_xla lowers `>>` to a division, so the shifts are spelt out.
        for shift, multiplier in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
            high = torch.bitwise_right_shift(words, _word(shift, like)) & _word(2 ** (32 - shift) - 1, like)
            words = (words ^ high) * _word(multiplier, like)
        return words ^ (torch.bitwise_right_shift(words, _word(16, like)) & _word(0xFFFF, like))


def _word(value: int, like: Tensor) -> Tensor:
    """The low 32 bits as an int32 tensor. torch_xla widens to 64 bits, which a TPU emulates, beside a Python int."""
    return torch.full((), (value + 2**31) % 2**32 - 2**31, dtype=torch.int32, device=like.device)
