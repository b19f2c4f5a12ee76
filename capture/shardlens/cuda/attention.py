"""CUDA's fused attention kernels, for the CPU.

DTensor has sharding rules for CUDA's fused attention, and none for the CPU's.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend
from torch.nn.functional import pad

from shardlens.cuda.attention_checks import check_arguments
from shardlens.cuda.attention_choice import Attention, set_default_order
from shardlens.cuda.marks import is_host, mark_of

aten = torch.ops.aten
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def register(library: torch.library.Library, capability: int) -> None:
    set_default_order(capability)
    for key in ("AutogradCPU", "CPU"):
        library.impl("scaled_dot_product_attention", _dispatch, key)
    library.impl("_scaled_dot_product_cudnn_attention", _cudnn, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", _cudnn_backward, "CPU")
    library.impl("_scaled_dot_product_flash_attention", _flash, "CPU")
    library.impl("_scaled_dot_product_flash_attention_backward", _flash_backward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention", _efficient, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", _efficient_backward, "CPU")


def _dispatch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if all(is_host(mark_of(tensor)) for tensor in (query, key, value)):
        on_cpu = aten.scaled_dot_product_attention.default._op_dk
        operands = (query, key, value, mask, dropout, causal)
        return on_cpu(_COMPOSITE, *operands, scale=scale, enable_gqa=enable_gqa)
    call = Attention(query, key, value, mask, float(dropout), causal, enable_gqa)
    check_arguments(call)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.zeros_like(mask, dtype=query.dtype).masked_fill(~mask, float("-inf"))
    backend = call.choose()
    for_backward = torch.is_grad_enabled() and any(t.requires_grad for t in (query, key, value))
    if backend == SDPBackend.CUDNN_ATTENTION:
        cudnn = aten._scaled_dot_product_cudnn_attention
        return cudnn(query, key, value, mask, for_backward, dropout, causal, scale=scale)[0]
    if backend == SDPBackend.FLASH_ATTENTION:
        flash, width = aten._scaled_dot_product_flash_attention, query.shape[-1]
        if width % 8 == 0:
            return flash(query, key, value, dropout, causal, scale=scale)[0]
        padded = (pad(tensor, (0, -width % 8)) for tensor in (query, key, value))
        return flash(*padded, dropout, causal, scale=scale or width**-0.5)[0][..., :width]
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        if mask is not None:
            mask = mask.expand(*query.shape[:3], key.shape[2])
        efficient = aten._scaled_dot_product_efficient_attention
        return efficient(query, key, value, mask, for_backward, dropout, causal, scale=scale)[0]
    return aten._scaled_dot_product_attention_math(
        query, key, value, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa
    )[0]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: Any
) -> tuple[Tensor, Tensor, Tensor, Tensor, float]:
    """Returns the scores, the operands widened to all heads, and the scale.

    Dropout is left out, which is its expected value: ranks could not agree on a mask here.
    """
    repeats = query.shape[1] // key.shape[1]
    query = query.float()
    key, value = (tensor.float().repeat_interleave(repeats, 1) for tensor in (key, value))
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    scores = query @ key.mT * scale
    if mask is not None:
        scores = scores + mask
    if causal:
        hidden = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
        scores = scores.masked_fill(hidden, float("-inf"))
    return scores, query, key, value, scale


def _forward(results: tuple[Any, ...], *operands: Any) -> tuple[Any, ...]:
    """Gives the meta kernel's results numbers: the output, the log-sum-exp, zeros for the rest."""
    real = [
        torch.empty_strided(r.shape, r.stride(), dtype=r.dtype).zero_()
        if isinstance(r, Tensor)
        else r
        for r in results
    ]
    scores, _, _, value, _ = _attend(*operands)
    real[0].copy_(scores.softmax(-1).nan_to_num() @ value)
    if real[1].numel():
        real[1].flatten(2)[..., : scores.shape[2]] = scores.logsumexp(-1)
    return tuple(real)


def _backward(gradient: Tensor, out: Tensor, lse: Tensor, *operands: Any) -> tuple[Tensor, ...]:
    """Uses the saved output and log-sum-exp, as ring attention merges those across ranks."""
    scores, query, key, value, scale = _attend(*operands)
    weights = (scores - lse.flatten(2)[..., : scores.shape[2], None]).exp().nan_to_num()
    gradient = gradient.float()
    of_scores = weights * (gradient @ value.mT - (gradient * out).sum(-1, keepdim=True))
    wide = (of_scores @ key * scale, of_scores.mT @ query * scale, weights.mT @ gradient)
    narrow = (
        torch.empty_like(like).copy_(of.unflatten(1, (like.shape[1], -1)).sum(2))
        for of, like in zip(wide, operands[:3], strict=True)
    )
    return (*narrow, of_scores)


def _on_meta(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if t is None else torch.empty_like(t, device="meta") for t in tensors]


def _cudnn(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    for_backward: bool,
    dropout: float = 0.0,
    causal: bool = False,
    debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    operands = _on_meta(query, key, value, mask)
    results = aten._scaled_dot_product_cudnn_attention(*operands, for_backward)
    return _forward(results, query, key, value, mask, causal, scale)


def _cudnn_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    gradient, query, key, value, out, lse, _, _, mask, *_, causal = args
    return _backward(gradient, out, lse, query, key, value, mask, causal, scale)[:3]


def _flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    results = aten._scaled_dot_product_flash_attention(*_on_meta(query, key, value))
    return _forward(results, query, key, value, None, causal, scale)


def _flash_backward(*args: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    gradient, query, key, value, out, lse = args[:6]
    return _backward(gradient, out, lse, query, key, value, None, args[11], scale)[:3]


def _efficient(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    for_backward: bool,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    operands = _on_meta(query, key, value, mask)
    results = aten._scaled_dot_product_efficient_attention(*operands, for_backward)
    return _forward(results, query, key, value, mask, causal, scale)


def _efficient_backward(*args: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    gradient, query, key, value, mask, out, lse, _, _, _, wanted, *causal = args
    *of_operands, of_scores = _backward(
        gradient, out, lse, query, key, value, mask, any(causal), scale
    )
    return (*of_operands, of_scores.to(mask.dtype) if mask is not None and wanted[3] else None)
