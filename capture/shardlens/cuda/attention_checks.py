"""The arguments that `scaled_dot_product_attention` refuses on CUDA, whichever kernel it takes.

A mask together with `is_causal` is refused by the math kernel alone, which makes that check itself.
"""

from __future__ import annotations

import torch

from shardlens.cuda.attention_choice import Attention
from shardlens.cuda.marks import is_gpu, is_host, mark_of
from shardlens.cuda.moves import is_tracing


def check_arguments(call: Attention) -> None:
    for check in (_check_types, _check_devices, _check_sizes, _check_mask):
        if problem := check(call):
            raise RuntimeError(problem)
    if not 0 <= call.dropout <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {call.dropout}")


def _check_types(call: Attention) -> str:
    query, key, value, mask = call[:4]
    if not query.dtype == key.dtype == value.dtype:
        return (
            "Expected query, key, and value to have the same dtype, but got "
            f"{query.dtype}, {key.dtype} and {value.dtype}"
        )
    if min(query.ndim, key.ndim, value.ndim) < 2:
        return (
            "Expected query, key, and value to all be at least 2 dimensional, but got "
            f"{query.ndim}, {key.ndim} and {value.ndim} dimensions"
        )
    if mask is not None and mask.dtype not in (torch.bool, torch.float32, query.dtype):
        return (
            "Expected attn_mask dtype to be bool or float or to match query dtype, but got "
            f"{mask.dtype} for a {query.dtype} query"
        )
    return ""


def _check_devices(call: Attention) -> str:
    operands = [tensor for tensor in call[:4] if tensor is not None and tensor.ndim]
    marks = [mark_of(tensor) for tensor in operands]
    if not (any(map(is_host, marks)) and any(map(is_gpu, marks))) or is_tracing():
        return ""
    found = ", ".join(str(mark or "cuda") for mark in marks)
    return f"Expected query, key, value and attn_mask to be on the same device, but got {found}"


def _check_sizes(call: Attention) -> str:
    """Other sizes that do not fit leave only the math kernel, whose products refuse them."""
    query, key, value = call[:3]
    if query.shape[-1] != key.shape[-1]:
        return (
            "Expected query and key to have the same head dimension, but got "
            f"{query.shape[-1]} and {key.shape[-1]}"
        )
    if key.shape[-2] != value.shape[-2]:
        return (
            "Expected key and value to have the same sequence length, but got "
            f"{key.shape[-2]} and {value.shape[-2]}"
        )
    is_grouped = call.grouped and min(query.ndim, key.ndim, value.ndim) > 2
    if is_grouped and any(t.shape[-3] and query.shape[-3] % t.shape[-3] for t in (key, value)):
        return "Number of heads in key and value must divide the number of heads in query"
    return ""


def _check_mask(call: Attention) -> str:
    if call.mask is None or not call.query.ndim == call.key.ndim == 4:
        return ""
    scores = (*call.query.shape[:3], call.key.shape[2])
    pairs = zip(reversed(call.mask.shape), reversed(scores), strict=False)
    if all(own in (1, size) or size == 1 for own, size in pairs):
        return ""
    return (
        f"attn_mask of shape {list(call.mask.shape)} cannot be broadcast to the attention "
        f"scores of shape {list(scores)}"
    )
