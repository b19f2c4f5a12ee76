"""The interface of apex."""

from __future__ import annotations

from typing import Any

from shardlens.libraries.substitutes import norms, optimizers

_NORMS = {
    "FusedLayerNorm": norms.Norm,
    "MixedFusedLayerNorm": norms.Norm,
    "FusedRMSNorm": norms.RMSNorm,
    "MixedFusedRMSNorm": norms.RMSNorm,
}
MODULES: dict[str, dict[str, Any]] = {
    "amp_C": {
        "multi_tensor_adam": optimizers.multi_tensor_adam,
        "multi_tensor_l2norm": optimizers.multi_tensor_l2norm,
        "multi_tensor_scale": optimizers.multi_tensor_scale,
    },
    "apex.contrib.layer_norm": {"FastLayerNorm": norms.Norm},
    "apex.multi_tensor_apply": {"multi_tensor_applier": optimizers.MultiTensorApply(1 << 16)},
    "apex.normalization": _NORMS,
    "apex.normalization.fused_layer_norm": _NORMS,
    "apex.optimizers": {
        "FusedAdam": optimizers.FusedAdam,
        "FusedLAMB": optimizers.FusedLAMB,
        "FusedSGD": optimizers.FusedSGD,
    },
    "apex.optimizers.fused_adam": {"FusedAdam": optimizers.FusedAdam},
}
