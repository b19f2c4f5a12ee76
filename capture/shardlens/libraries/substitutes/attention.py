"""Attention that keeps no matrix of scores, with the options of flash-attn.

Tensors are [batch, tokens, heads, width]. A causal mask is aligned with the last query and key.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None = None,
    causal: bool = False,
    window: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    slopes: Tensor | None = None,
    dropout: float = 0.0,
    starts: tuple[Tensor, Tensor] | None = None,
    with_sums: bool = False,
) -> Any:
    """`starts` cut a batch of one into sequences. `with_sums` adds the scores' logsumexp."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    left, right = window[0], 0 if causal else window[1]
    is_usual = left < 0 and (right < 0 or (right == 0 and q.shape[1] == k.shape[1]))
    if is_usual and not (softcap or starts or with_sums) and slopes is None:
        # The estimates know torch's own op.
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        options = {"scale": scale, "is_causal": right == 0, "enable_gqa": k.shape[2] != q.shape[2]}
        result = F.scaled_dot_product_attention(*heads_first, dropout_p=dropout, **options)
        return result.transpose(1, 2).contiguous()
    starts_q, starts_k = starts or (None, None)
    out, sums = forward(q, k, v, starts_q, starts_k, slopes, scale, left, right, softcap)
    return (out, sums) if with_sums else out


@torch.library.custom_op("flash_substitute::attention", mutates_args=())
def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    slopes: Tensor | None,
    scale: float,
    left: int,
    right: int,
    softcap: float,
) -> tuple[Tensor, Tensor]:
    out, sums = (result.zero_() for result in _results(q, k, v))
    for rows, columns in _sequences(starts_q, starts_k):
        keys, values = (_for_each_head(x[:, columns], q) for x in (k, v))
        scores, _ = _scores(q[:, rows].float(), keys, slopes, scale, left, right, softcap)
        sums[:, :, rows] = scores.logsumexp(-1)
        out[:, rows] = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(0), values)
    return out, sums


@torch.library.custom_op("flash_substitute::attention_backward", mutates_args=())
def backward(
    gradient: Tensor,
    out: Tensor,
    sums: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    starts_q: Tensor | None,
    starts_k: Tensor | None,
    slopes: Tensor | None,
    scale: float,
    left: int,
    right: int,
    softcap: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`out` and `sums` may be those of more keys, as in ring attention."""
    dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
    for rows, columns in _sequences(starts_q, starts_k):
        queries, arriving = q[:, rows].float(), gradient[:, rows].float()
        keys, values = (_for_each_head(x[:, columns], q) for x in (k, v))
        scores, slope = _scores(queries, keys, slopes, scale, left, right, softcap)
        weights = (scores - sums[:, :, rows, None]).exp().nan_to_num(0)
        mean = torch.einsum("bqhd,bqhd->bhq", arriving, out[:, rows].float())[..., None]
        of_scores = weights * (torch.einsum("bqhd,bkhd->bhqk", arriving, values) - mean) * slope
        dq[:, rows] = torch.einsum("bhqk,bkhd->bqhd", of_scores, keys)
        for target, first, second in ((dk, of_scores, queries), (dv, weights, arriving)):
            by_head = torch.einsum("bhqk,bqhd->bkhd", first, second)
            target[:, columns] = by_head.unflatten(2, (k.shape[2], -1)).sum(3)
    return dq, dk, dv


@forward.register_fake
def _results(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, tokens, heads, _width = q.shape
    out = q.new_empty(batch, tokens, heads, v.shape[-1])
    return out, q.new_empty(batch, heads, tokens, dtype=torch.float32)


@backward.register_fake
def _gradients(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(x.new_empty(x.shape) for x in arguments[3:6])


def _keep(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:6])
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, gradient: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *backward(gradient, *ctx.saved_tensors, *ctx.options), *[None] * 7


forward.register_autograd(_differentiate, setup_context=_keep)


def _sequences(starts_q: Tensor | None, starts_k: Tensor | None) -> Iterator[tuple[slice, slice]]:
    if starts_q is None or starts_k is None:
        yield slice(None), slice(None)
        return
    rows, columns = starts_q.tolist(), starts_k.tolist()
    for index in range(len(rows) - 1):
        yield slice(*rows[index : index + 2]), slice(*columns[index : index + 2])


def _for_each_head(shared: Tensor, q: Tensor) -> Tensor:
    return shared.float().repeat_interleave(q.shape[2] // shared.shape[2], dim=2)


def _scores(
    q: Tensor, k: Tensor, slopes: Tensor | None, scale: float, left: int, right: int, cap: float
) -> tuple[Tensor, Tensor | float]:
    """With their derivative by the product of query and key."""
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * scale
    slope: Tensor | float = scale
    if cap:
        squashed = (scores / cap).tanh()
        scores, slope = squashed * cap, scale * (1 - squashed.square())
    keys = torch.arange(k.shape[1], device=q.device)
    queries = torch.arange(k.shape[1] - q.shape[1], k.shape[1], device=q.device)
    ahead = keys - queries[:, None]
    if slopes is not None:
        scores = scores - slopes[..., None, None] * ahead.abs()
    hidden = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
    return scores.masked_fill(hidden, -math.inf), slope
