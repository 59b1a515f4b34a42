"""Attention in which each segment of a row sees only itself."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from xla_mlm.model.dropout import Noise
from xla_mlm.model.eager_attention import attend_eagerly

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
        return attend_eagerly(query, key, value, seen)
    keep = None
    if rate and noise.active:
        keep = noise.keep(torch.Size([query.shape[0], query.shape[2], query.shape[1], key.shape[1]]), rate, site)
    query = (query.float() * query.shape[-1] ** -0.5).to(query.dtype)
    return _Attention.apply(query, key, value, seen, keep, rate)


class _Attention(torch.autograd.Function):
    """Attention's cost is in moving [rows, heads, queries, keys] to and from memory.

    Autograd keeps the weights in fp32, and goes over them several times. This keeps them once, in the values'
    type, with dropout's mask as their sign; and it takes softmax's sum over the keys from the far smaller output.
    """

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, seen: Tensor, keep: Tensor | None, rate: float
    ) -> Tensor:
        scores = torch.einsum("bqhd,bkhd->bhqk", query, key)
        weights = torch.where(seen, scores.float(), _HIDDEN).softmax(-1)
        signed = (weights if keep is None else torch.where(keep, weights, -weights)).to(value.dtype)
        ctx.scale = None if keep is None else 1 / (1 - rate)
        output = torch.einsum("bhqk,bkhd->bqhd", signed if keep is None else signed.relu(), value)
        output = _scaled(output, ctx.scale)
        ctx.save_for_backward(query, key, value, signed, output)
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, signed, output = ctx.saved_tensors
        kept, weights = (signed, signed) if ctx.scale is None else (signed.relu(), signed.abs())
        mean = (gradient.float() * output.float()).sum(-1).transpose(1, 2).unsqueeze(-1)
        gradient = _scaled(gradient, ctx.scale)
        of_kept = torch.einsum("bqhd,bkhd->bhqk", gradient, value)
        of_scores = (kept.float() * of_kept.float() - weights.float() * mean).to(query.dtype)
        return (
            torch.einsum("bhqk,bkhd->bqhd", of_scores, key),
            torch.einsum("bhqk,bqhd->bkhd", of_scores, query),
            torch.einsum("bhqk,bqhd->bkhd", kept, gradient),
            None,
            None,
            None,
        )


def _scaled(values: Tensor, scale: float | None) -> Tensor:
    return values if scale is None else (values.float() * scale).to(values.dtype)


def to_heads(project: Callable[[Tensor], Tensor], hidden: Tensor, heads: int) -> Tensor:
    """[rows, tokens, heads, size]."""
    if hidden.device.type != "xla" or type(project) is not nn.Linear:
        return project(hidden).unflatten(-1, (heads, -1))
    # `linear` flattens rows and tokens, and a TPU then copies each head's activations twice to lay them out anew.
    split = torch.einsum("bte,hde->bthd", hidden, project.weight.unflatten(0, (heads, -1)))
    return split if project.bias is None else split + project.bias.view(heads, -1).to(split.dtype)


def from_heads(project: Callable[[Tensor], Tensor], split: Tensor) -> Tensor:
    if split.device.type != "xla" or type(project) is not nn.Linear:
        return project(split.flatten(2))
    hidden = torch.einsum("bthd,ehd->bte", split, project.weight.unflatten(1, split.shape[2:]))
    return hidden if project.bias is None else hidden + project.bias.to(hidden.dtype)
