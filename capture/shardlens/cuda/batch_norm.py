"""The steps of `SyncBatchNorm`, which torch has for CUDA alone, made of ordinary ops."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardlens.patching.patches import Patches


def install_batch_norm(patches: Patches) -> None:
    patches.set("torch:batch_norm_stats", _statistics)
    patches.set("torch:batch_norm_gather_stats_with_counts", _merge_statistics)
    patches.set("torch:batch_norm_elemt", _normalize)
    patches.set("torch:batch_norm_backward_reduce", _reduce_gradient)
    patches.set("torch:batch_norm_backward_elemt", _input_gradient)


def _other_dims(tensor: Tensor) -> list[int]:
    return [0, *range(2, tensor.ndim)]


def _spread(per_channel: Tensor, like: Tensor) -> Tensor:
    return per_channel.view(1, -1, *[1] * (like.ndim - 2))


def _widen(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _statistics(tensor: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    variance, mean = torch.var_mean(_widen(tensor), _other_dims(tensor), correction=0)
    return mean, (variance + eps).rsqrt()


def _merge_statistics(
    _: Tensor,
    means: Tensor,
    scales: Tensor,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    total = counts.sum()
    shares = (counts / total).unsqueeze(1)
    mean = (means * shares).sum(0)
    variance = ((scales.pow(-2) - eps + (means - mean).square()) * shares).sum(0)
    if running_mean is not None and running_variance is not None:
        running_mean.lerp_(mean.to(running_mean.dtype), momentum)
        running_variance.lerp_((variance * total / (total - 1)).to(running_mean.dtype), momentum)
    return mean, (variance + eps).rsqrt()


def _normalize(
    tensor: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, scale: Tensor, _: Any
) -> Tensor:
    scale = scale if weight is None else scale * weight
    result = (tensor - _spread(mean, tensor)) * _spread(scale, tensor)
    return (result if bias is None else result + _spread(bias, tensor)).to(tensor.dtype)


def _reduce_gradient(
    gradient: Tensor, tensor: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *_: bool
) -> tuple[Tensor, ...]:
    total = _widen(gradient).sum(_other_dims(tensor))
    centred = (gradient * (tensor - _spread(mean, tensor))).sum(_other_dims(tensor))
    dtype = (mean if weight is None else weight).dtype
    return total, centred, (centred * scale).to(dtype), total.to(dtype, copy=True)


def _input_gradient(
    gradient: Tensor,
    tensor: Tensor,
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    total: Tensor,
    centred: Tensor,
    counts: Tensor,
) -> Tensor:
    count = counts.sum()
    along = (tensor - _spread(mean, tensor)) * _spread(centred / count * scale.square(), tensor)
    scale = scale if weight is None else scale * weight
    result = (gradient - _spread(total / count, tensor) - along) * _spread(scale, tensor)
    return result.to(tensor.dtype)
