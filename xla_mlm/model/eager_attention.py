"""Attention without dropout in plain PyTorch, where shapes are free to vary."""

from itertools import chain, groupby, pairwise

import torch
from torch import Tensor
from torch.nn import functional


def attend_eagerly(query: Tensor, key: Tensor, value: Tensor, seen: Tensor) -> Tensor:
    """On a CPU, one call for each segment spares the scores that the mask would hide. A GPU prefers one call."""
    if query.device.type != "cpu":
        return _fused(query, key, value, seen)
    rows, length = key.shape[:2]
    # Each query sees one span of keys, counted here through all the rows. Neighbours that see the same form a run.
    firsts = seen[:, 0].view(torch.uint8).argmax(-1) + length * torch.arange(rows)[:, None]
    ends = firsts + seen[:, 0].sum(-1, dtype=torch.int32)
    spans = zip(firsts.flatten().tolist(), ends.flatten().tolist(), strict=True)
    runs, sizes = zip(*((span, len(list(run))) for span, run in groupby(spans)), strict=True)
    pieces = list(pairwise(sorted({0, rows * length, *chain(*runs)})))
    number_of = {piece: number for number, piece in enumerate(pieces)}
    numbers = [number_of.get(run, -1) for run in runs]
    if -1 in numbers:  # A sliding window, whose spans overlap.
        return _fused(query, key, value, seen)
    # Split, not sliced: the gradient of each slice would be as large as the whole.
    queries = query.flatten(0, 1)[None].split(sizes, 1)
    keys, values = (part.flatten(0, 1)[None].split([end - first for first, end in pieces], 1) for part in (key, value))
    parts = [_fused(part, keys[number], values[number], None) for part, number in zip(queries, numbers, strict=True)]
    return torch.cat(parts, 1).view(query.shape)


def _fused(query: Tensor, key: Tensor, value: Tensor, seen: Tensor | None) -> Tensor:
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    return functional.scaled_dot_product_attention(query, key, value, seen).transpose(1, 2)
