"""The interfaces of flash-attn 2 and 3."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from shardlens.libraries.substitutes import attention, norms
from shardlens.patching.limit import SimulationLimit

_LARGEST_HEAD = 256
_NO_WINDOW = (-1, -1)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    _starts: tuple[Tensor, Tensor] | None = None,
) -> Any:
    _check(q, k, v)
    options = (softmax_scale, causal, window_size, softcap, alibi_slopes, dropout_p)
    result = attention.attend(q, k, v, *options, _starts, return_attn_probs)
    return (*result, None) if return_attn_probs else result


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    if block_table is not None:
        flash_attn_with_kvcache()
    if cu_seqlens_q.dtype != torch.int32 or cu_seqlens_k.dtype != torch.int32:
        raise RuntimeError("FlashAttention needs `cu_seqlens` of dtype int32")
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic)
    starts = (cu_seqlens_q, cu_seqlens_k)
    result = flash_attn_func(q[None], k[None], v[None], *options, return_attn_probs, starts)
    return (result[0].squeeze(0), result[1][0], None) if return_attn_probs else result.squeeze(0)


def flash_attn_qkvpacked_func(qkv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(*qkv.unbind(2), *args, **kwargs)


def flash_attn_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_func(q, *kv.unbind(2), *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, *args: Any, **kwargs: Any
) -> Any:
    q, k, v = qkv.unbind(1)
    lengths = (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    return flash_attn_varlen_func(q, k, v, *lengths, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(q: Tensor, kv: Tensor, *args: Any, **kwargs: Any) -> Any:
    return flash_attn_varlen_func(q, *kv.unbind(1), *args, **kwargs)


def flash_attn_with_kvcache(*_: Any, **__: Any) -> Any:
    raise SimulationLimit(
        "flash-attn's attention on a cache of keys has no substitute",
        "give the target `args` with which the script generates nothing",
    )


def flash_attn_3_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    *,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    **tuning: Any,
) -> Any:
    _refuse_options(tuning)
    options = (softmax_scale, causal, window_size, softcap, None, False, return_attn_probs)
    result = flash_attn_func(q, k, v, 0.0, *options)
    return result[:2] if return_attn_probs else result


def flash_attn_3_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = _NO_WINDOW,
    softcap: float = 0.0,
    return_attn_probs: bool = False,
    **tuning: Any,
) -> Any:
    _refuse_options(tuning)
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (softmax_scale, causal, window_size, softcap, None, False, return_attn_probs)
    result = flash_attn_varlen_func(*(q, k, v, *lengths, 0.0, *options))
    return result[:2] if return_attn_probs else result


def _refuse_options(options: dict[str, Any]) -> None:
    for name in options.keys() - {"num_splits", "pack_gqa", "deterministic", "sm_margin"}:
        if isinstance(options[name], Tensor) or options[name]:
            raise SimulationLimit(f"the substitute for flash-attn 3 has no `{name}`")


def _check(q: Tensor, k: Tensor, v: Tensor) -> None:
    """What the real kernels refuse."""
    if q.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError(f"FlashAttention takes only float16 and bfloat16, not {q.dtype}")
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise RuntimeError("FlashAttention needs query, key and value of one dtype")
    if q.shape[2] % k.shape[2] or q.shape[-1] > _LARGEST_HEAD:
        raise RuntimeError(
            "FlashAttention needs heads of at most 256, and a number of key heads that divides "
            f"that of the query heads, but got {list(q.shape)} and {list(k.shape)}"
        )


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    if cu_seqlens is None and isinstance(seqlen_offsets, int):
        places: Any = slice(seqlen_offsets, seqlen_offsets + x.shape[1])
    elif cu_seqlens is None:
        places = seqlen_offsets[:, None] + _count(seqlen_offsets, x.shape[1])  # type: ignore[index]
    else:
        tokens = _count(cu_seqlens, x.shape[0])
        sequence = torch.searchsorted(cu_seqlens[1:], tokens, right=True)
        offsets = seqlen_offsets if isinstance(seqlen_offsets, int) else seqlen_offsets[sequence]
        places = tokens - cu_seqlens[sequence] + offsets
    cos, sin = (table[places].unsqueeze(-2).to(x.dtype) for table in (cos, sin))
    width = 2 * cos.shape[-1]
    turned = x[..., :width]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if interleaved else turned.chunk(2, -1)
    pair = (a * cos - b * sin, a * sin + b * cos)
    parts = [torch.stack(pair, -1).flatten(-2)] if interleaved else [*pair]
    result = torch.cat([*parts, x[..., width:]] if width < x.shape[-1] else parts, -1)
    return x.copy_(result) if inplace else result


def _count(like: Any, length: int) -> Tensor:
    return like.new_ones(length).cumsum(0, dtype=like.dtype) - 1


def apply_rotary_emb_qkv_(qkv: Tensor, cos: Tensor, sin: Tensor, **options: Any) -> Tensor:
    q, k, v = qkv.unbind(2)
    return torch.stack([*(apply_rotary_emb(x, cos, sin, **options) for x in (q, k)), v], 2)


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    *,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    zero_centered_weight: bool = False,
    is_rms_norm: bool = False,
    **others: Any,
) -> Any:
    for name, value in others.items():
        if isinstance(value, Tensor) or value:
            raise SimulationLimit(f"the substitute for flash-attn's norms has no `{name}`")
    total = F.dropout(x, dropout_p) if dropout_p else x
    total = total.float() if residual_in_fp32 and prenorm else total
    total = total if residual is None else total + residual
    weight = weight + 1 if zero_centered_weight else weight
    result = norms.normalize(total, weight, bias, eps, is_rms_norm).to(x.dtype)
    return (result, total) if prenorm else result


def rms_norm_fn(*args: Any, **kwargs: Any) -> Any:
    return layer_norm_fn(*args, **kwargs, is_rms_norm=True)


class RMSNorm(norms.RMSNorm):
    def forward(self, x: Tensor, residual: Tensor | None = None, **options: Any) -> Any:
        return rms_norm_fn(x, self.weight, None, residual, eps=self.eps, **options)


class CrossEntropyLoss(nn.CrossEntropyLoss):
    def __init__(self, *, inplace_backward: bool = False, process_group: Any = None, **k: Any):
        if process_group is not None:
            raise SimulationLimit("flash-attn's loss over a sharded vocabulary has no substitute")
        super().__init__(**k)

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return super().forward(logits.float(), target)


def unpad_input(hidden_states: Tensor, attention_mask: Tensor) -> tuple[Any, ...]:
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    indices = attention_mask.flatten().nonzero().flatten()
    starts = F.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    return hidden_states.flatten(0, 1)[indices], indices, starts, int(lengths.max()), lengths


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    padded = hidden_states.new_zeros(batch * seqlen, *hidden_states.shape[1:])
    return padded.index_put((indices,), hidden_states).unflatten(0, (batch, seqlen))


def _named(*functions: Any) -> dict[str, Any]:
    return {function.__name__: function for function in functions}


_SECOND = _named(
    *(flash_attn_func, flash_attn_qkvpacked_func, flash_attn_kvpacked_func),
    *(flash_attn_varlen_func, flash_attn_varlen_qkvpacked_func, flash_attn_varlen_kvpacked_func),
    flash_attn_with_kvcache,
)
_THIRD = {
    "flash_attn_func": flash_attn_3_func,
    "flash_attn_varlen_func": flash_attn_3_varlen_func,
    "flash_attn_with_kvcache": flash_attn_with_kvcache,
}
MODULES = {
    "flash_attn": _SECOND | {"__version__": "2.8.3"},
    "flash_attn.flash_attn_interface": _SECOND,
    "flash_attn.bert_padding": _named(unpad_input, pad_input)
    | {"index_first_axis": lambda x, indices: x[indices]},
    "flash_attn.layers.rotary": _named(apply_rotary_emb, apply_rotary_emb_qkv_)
    | {"apply_rotary_emb_func": apply_rotary_emb},
    "flash_attn.losses.cross_entropy": _named(CrossEntropyLoss),
    "flash_attn.ops.rms_norm": _named(RMSNorm)
    | {"rms_norm": lambda x, weight, epsilon: norms.normalize(x, weight, None, epsilon, True)},
    "flash_attn.ops.triton.layer_norm": _named(layer_norm_fn, rms_norm_fn, RMSNorm),
    "flash_attn_interface": _THIRD,
    "flash_attn_3.flash_attn_interface": _THIRD,
}
