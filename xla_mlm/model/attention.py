"""Attention in which each segment of a row sees only itself."""

import torch
from torch import Tensor
from torch.nn import functional

from xla_mlm.model.dropout import Noise

_HIDDEN = -1e30


def visible(
    query_segments: Tensor, query_positions: Tensor, segments: Tensor, positions: Tensor, window: int
) -> Tensor:
    """[rows, 1, queries, keys]. Padding sees padding, so that no query is left with nothing."""
    seen = query_segments[:, :, None] == segments[:, None, :]
    if window:
        seen = seen & ((query_positions[:, :, None] - positions[:, None, :]).abs() <= window)
    return seen[:, None]


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary positions, for [rows, tokens, heads, size]."""
    first, second = heads.float().chunk(2, dim=-1)
    turned = torch.cat((-second, first), dim=-1)
    return (heads.float() * cos[:, :, None] + turned * sin[:, :, None]).to(heads.dtype)


def attend(query: Tensor, key: Tensor, value: Tensor, seen: Tensor, noise: Noise, rate: float, site: int) -> Tensor:
    """All three are [rows, tokens, heads, size], and so is the result."""
    if query.device.type != "xla" and not (rate and noise.active):
        query, key, value = (part.transpose(1, 2) for part in (query, key, value))
        return functional.scaled_dot_product_attention(query, key, value, seen).transpose(1, 2)
    scores = torch.einsum("bqhd,bkhd->bhqk", (query.float() * query.shape[-1] ** -0.5).to(query.dtype), key)
    weights = torch.where(seen, scores.float(), _HIDDEN).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", noise.drop(weights, rate, site).to(value.dtype), value)
