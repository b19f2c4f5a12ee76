"""The interface of Transformer Engine. FP8 recipes are taken, and computed in the layers' dtype."""

from __future__ import annotations

import contextlib
import enum
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
import torch.utils.checkpoint
from torch import Tensor

from shardlens.libraries.substitutes import norms, optimizers
from shardlens.libraries.substitutes.attention import attend
from shardlens.libraries.substitutes.parallel_linear import (
    Layer,
    LayerNormLinear,
    LayerNormMLP,
    Linear,
    refuse_options,
    take_sharding,
)


class LayerNorm(norms.Norm):
    def __init__(self, normalized_shape: Any = None, eps: float = 1e-5, **options: Any) -> None:
        options = {"device": "cuda", "dtype": options.get("params_dtype")} | options
        super().__init__(normalized_shape or options["hidden_size"], eps, **options)


class RMSNorm(LayerNorm):
    is_rms = True


class DotProductAttention(Layer):
    def __init__(
        self,
        num_attention_heads: int,
        kv_channels: Any,
        num_gqa_groups: int | None = None,
        attention_dropout: float = 0.0,
        qkv_format: str = "sbhd",
        attn_mask_type: str = "causal",
        window_size: Any = None,
        *,
        softmax_scale: float | None = None,
        layer_number: Any = None,
        attention_type: str = "self",
        **options: Any,
    ) -> None:
        super().__init__()
        take_sharding(options)
        refuse_options(self, options)
        self._dropout, self._scale = attention_dropout, softmax_scale
        self._format, self._mask_type, self._window = qkv_format, attn_mask_type, window_size

    def forward(
        self,
        query_layer: Tensor,
        key_layer: Tensor,
        value_layer: Tensor,
        attention_mask: Any = None,
        qkv_format: str | None = None,
        cu_seqlens_q: Any = None,
        cu_seqlens_kv: Any = None,
        *,
        attn_mask_type: str | None = None,
        window_size: Any = None,
        max_seqlen_q: Any = None,
        max_seqlen_kv: Any = None,
        **options: Any,
    ) -> Tensor:
        layout, mask = qkv_format or self._format, attn_mask_type or self._mask_type
        is_masked = layout != "thd" and ("padding" in mask or mask == "arbitrary")
        refuse_options(self, options | {f"attn_mask_type={mask}": is_masked})
        q, k, v = (
            x[None] if layout == "thd" else x.transpose(0, 1) if layout == "sbhd" else x
            for x in (query_layer, key_layer, value_layer)
        )
        out = attend(
            *(q, k, v, self._scale, "causal" in mask, window_size or self._window or (-1, -1)),
            dropout=self._dropout if self.training else 0.0,
            starts=(cu_seqlens_q, cu_seqlens_kv) if layout == "thd" else None,
        ).flatten(2)
        return (
            out.squeeze(0) if layout == "thd" else out.transpose(0, 1) if layout == "sbhd" else out
        )


class MultiheadAttention(Layer):
    def __init__(
        self,
        hidden_size: int,
        num_attention_heads: int,
        kv_channels: int | None = None,
        attention_dropout: float = 0.1,
        layernorm_epsilon: float = 1e-5,
        *,
        num_gqa_groups: int | None = None,
        attn_mask_type: str = "causal",
        window_size: Any = None,
        qkv_format: str = "sbhd",
        input_layernorm: bool = False,
        set_parallel_mode: bool = False,
        bias: bool = True,
        init_method: Any = None,
        output_layer_init_method: Any = None,
        layer_number: Any = None,
        fuse_qkv_params: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        shared = take_sharding(options) | {"bias": bias}
        norm = {n: options.pop(n) for n in ("normalization", "zero_centered_gamma") if n in options}
        refuse_options(self, options)
        self._width = kv_channels or hidden_size // num_attention_heads
        groups = num_gqa_groups or num_attention_heads
        self._queries = num_attention_heads // groups
        up: dict[str, Any] = shared | {"init_method": init_method}
        up["parallel_mode"] = "column" if set_parallel_mode else None
        joined = (num_attention_heads + 2 * groups) * self._width
        self._entry = "layernorm_qkv" if input_layernorm else "qkv"
        self.add_module(
            self._entry,
            LayerNormLinear(hidden_size, joined, layernorm_epsilon, **up, **norm)
            if input_layernorm
            else Linear(hidden_size, joined, **up),
        )
        self.core_attention = DotProductAttention(
            num_attention_heads,
            self._width,
            groups,
            attention_dropout,
            qkv_format,
            attn_mask_type,
            window_size,
        )
        self.proj = Linear(
            num_attention_heads * self._width,
            hidden_size,
            init_method=output_layer_init_method,
            parallel_mode="row" if set_parallel_mode else None,
            **shared,
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        *,
        is_first_microbatch: bool | None = None,
        **options: Any,
    ) -> Tensor:
        mixed = self.get_submodule(self._entry)(hidden_states)
        by_group = mixed.unflatten(-1, (-1, self._queries + 2, self._width))
        q, k, v = (x.flatten(-3, -2) for x in by_group.split([self._queries, 1, 1], -2))
        return self.proj(self.core_attention(q, k, v, attention_mask, **options))


class TransformerLayer(Layer):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        num_attention_heads: int,
        num_gqa_groups: int | None = None,
        layernorm_epsilon: float = 1e-5,
        hidden_dropout: float = 0.1,
        attention_dropout: float = 0.1,
        *,
        kv_channels: int | None = None,
        self_attn_mask_type: str = "causal",
        window_size: Any = None,
        attn_input_format: str = "sbhd",
        activation: str = "gelu",
        layer_number: Any = None,
        fuse_qkv_params: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self._dropout = hidden_dropout
        self.self_attention = MultiheadAttention(
            hidden_size,
            num_attention_heads,
            kv_channels,
            attention_dropout,
            layernorm_epsilon,
            num_gqa_groups=num_gqa_groups,
            attn_mask_type=self_attn_mask_type,
            window_size=window_size,
            qkv_format=attn_input_format,
            input_layernorm=True,
            **options,
        )
        self.layernorm_mlp = LayerNormMLP(
            hidden_size, ffn_hidden_size, layernorm_epsilon, activation=activation, **options
        )

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Any = None,
        self_attn_mask_type: str | None = None,
        **options: Any,
    ) -> Tensor:
        attended = self.self_attention(
            hidden_states, attention_mask, attn_mask_type=self_attn_mask_type, **options
        )
        x = hidden_states + F.dropout(attended, self._dropout, self.training)
        return x + F.dropout(self.layernorm_mlp(x), self._dropout, self.training)


def checkpoint(
    function: Any,
    *args: Any,
    distribute_saved_activations: bool = False,
    get_rng_state_tracker: Any = None,
    tp_group: Any = None,
    use_reentrant: bool = True,
    **kwargs: Any,
) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


def _plain_precision(*_: Any, **__: Any) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


_LAYERS = (Linear, LayerNormLinear, LayerNormMLP, LayerNorm, RMSNorm, DotProductAttention)
_FP8 = ("fp8_autocast", "autocast", "fp8_model_init", "quantized_model_init")
_RECIPES = ("DelayedScaling", "Float8CurrentScaling", "Float8BlockScaling", "MXFP8BlockScaling")
MODULES: dict[str, dict[str, Any]] = {
    "transformer_engine": {"__version__": "2.8.0"},
    "transformer_engine.common.recipe": dict.fromkeys(_RECIPES, SimpleNamespace)
    | {"Format": enum.Enum("Format", "E4M3 E5M2 HYBRID")},
    "transformer_engine.pytorch": dict.fromkeys(_FP8, _plain_precision)
    | {
        each.__name__: each for each in (*_LAYERS, MultiheadAttention, TransformerLayer, checkpoint)
    },
    "transformer_engine.pytorch.optimizers": {
        "FusedAdam": optimizers.FusedAdam,
        "FusedSGD": optimizers.FusedSGD,
    },
}
