"""Traces FlexAttention's `score_mod` once, and not again in each layer."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import torch

from shardlens.patching.patches import Function, Patches
from shardlens.tensors.operators import PLAIN_TENSORS
from shardlens.tensors.shape_only import Layout


def remember_score_graphs() -> None:
    known: dict[Hashable, Any] = {}

    def trace(original: Function, score_mod: Any, index_values: Any, other_buffers: Any) -> Any:
        operands = (*index_values, *other_buffers)
        # Dynamo's graph of it reads nothing but its operands. A tracer's are of other classes.
        if not isinstance(score_mod, torch.fx.GraphModule) or any(
            type(operand) not in PLAIN_TENSORS for operand in operands
        ):
            return original(score_mod, index_values, other_buffers)
        key = (score_mod, *((Layout.of(each), each.requires_grad) for each in operands))
        if key not in known:
            known[key] = original(score_mod, index_values, other_buffers)
        return known[key]

    Patches().wrap("torch._higher_order_ops.flex_attention:create_fw_bw_graph", trace)
