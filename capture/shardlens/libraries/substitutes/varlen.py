"""CPU kernels for the CUDA ops behind `torch.nn.attention.varlen`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardlens.libraries.substitutes import attention
from shardlens.patching.limit import SimulationLimit

_FOR_INFERENCE = ("seqused_k", "block_table", "alibi_slopes")
_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    _library.impl("_flash_attention_forward", _forward, "CPU")
    _library.impl("_flash_attention_backward", _backward, "CPU")


def _forward(q: Tensor, k: Tensor, v: Tensor, /, *args: Any, **options: Any) -> tuple[Tensor, ...]:
    starts_q, starts_k, _, _, _, causal, _ = args
    if starts_q is None or any(options.get(name) is not None for name in _FOR_INFERENCE):
        raise SimulationLimit(
            "flash attention over a cache of keys, or with ALiBi, cannot be computed on the CPU",
            "select another kind of attention with the target's `args`",
        )
    settings = _settings(q, causal, options)
    out, sums = attention.forward(q[None], k[None], v[None], starts_q, starts_k, *settings)
    state = (torch.zeros(shape, dtype=torch.uint64) for shape in ((2,), ()))
    return out[0].clone(), sums[0].clone(), *state, q.new_empty(0)


def _backward(*args: Any, **options: Any) -> tuple[Tensor, ...]:
    gradient, q, k, v, out, sums, starts_q, starts_k, _, _, _, causal, *_ = args
    operands = (tensor[None] for tensor in (gradient, out, sums, q, k, v))
    found = attention.backward(*operands, starts_q, starts_k, *_settings(q, causal, options))
    return tuple(each[0].clone() for each in found)


def _settings(q: Tensor, causal: bool, options: dict[str, Any]) -> tuple[Any, ...]:
    sides = (options.get(f"window_size_{side}") for side in ("left", "right"))
    left, right = (-1 if size is None else size for size in sides)
    return None, options.get("scale") or q.shape[-1] ** -0.5, left, 0 if causal else right, 0.0
