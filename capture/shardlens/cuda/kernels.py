"""Makes CPU tensors take the code paths that CUDA tensors would, where sharding can tell."""

from __future__ import annotations

import warnings
from typing import Any

import torch

from shardlens.cuda import attention
from shardlens.cuda.batch_norm import install_batch_norm
from shardlens.cuda.marks import is_host, mark_of
from shardlens.cuda.moves import is_tracing
from shardlens.patching import resolution
from shardlens.patching.patches import Function, Patches

_libraries: list[torch.library.Library] = []
"""A library's kernels last as long as it does."""


def behave_like_cuda(patches: Patches, capability: int) -> None:
    library = torch.library.Library("aten", "IMPL")
    _libraries.append(library)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if resolution.exists("torch._C:_get_sdp_priority_order"):
            attention.register(library, capability)
        # Decomposed, the norm makes three times the collectives on a sharded sequence.
        if resolution.exists("torch:ops.aten._fused_rms_norm_backward"):
            library.impl(torch.ops.aten._fused_rms_norm.default, _rms_norm, "CPU")
            library.impl(torch.ops.aten._fused_rms_norm_backward.default, _rms_norm_backward, "CPU")
        library.impl("histc", _count_in_bins, "AutogradCPU")
        library.impl("dropout", _dropout, "AutogradCPU")
    # That module sees a CPU mesh, on which it would gather and then slice.
    all_to_all = "torch.distributed.tensor._collective_utils:shard_dim_alltoall"
    patches.wrap(all_to_all, _all_to_all, everywhere=True)
    for devices in (
        "torch.utils._foreach_utils:_get_foreach_kernels_supported_devices",
        "torch.optim.optimizer:_get_capturable_supported_devices",
    ):
        patches.wrap(devices, _with_traced_cpu, everywhere=True)
    install_batch_norm(patches)


def _with_traced_cpu(devices: Function, /, *args: Any, **kwargs: Any) -> list[str]:
    """A traced optimizer sees the CPU. With `foreach` it refuses DTensors among plain tensors."""
    return [*devices(*args, **kwargs), *["cpu"] * is_tracing()]


def _all_to_all(
    original: Function,
    tensor: torch.Tensor,
    gather_dim: int,
    shard_dim: int,
    mesh: Any,
    mesh_dim: int,
) -> torch.Tensor:
    if mesh._device_type != "cuda":
        return original(tensor, gather_dim, shard_dim, mesh, mesh_dim)
    group = mesh.get_group(mesh_dim).group_name
    return torch.ops._dtensor.shard_dim_alltoall(tensor, gather_dim, shard_dim, group)


def _count_in_bins(tensor: torch.Tensor, *bins: Any) -> torch.Tensor:
    """CUDA counts integers too, and routers rely on it."""
    with torch._C._AutoDispatchBelowAutograd():
        floats = tensor if tensor.is_floating_point() else tensor.double()
        return torch.ops.aten.histc(floats, *bins).to(tensor.dtype)


def _dropout(tensor: torch.Tensor, rate: float, training: bool) -> torch.Tensor:
    if training and 0 < rate < 1 and tensor.numel() and not is_host(mark_of(tensor)):
        return torch.native_dropout(tensor, rate, training)[0]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return torch.ops.aten.dropout.default._op_dk(composite, tensor, rate, training)


def _accumulation_dtype(tensor: torch.Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _rms_norm(
    tensor: torch.Tensor, shape: list[int], weight: torch.Tensor | None, eps: float | None
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = tensor.to(_accumulation_dtype(tensor))
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    scale = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    result = wide * scale if weight is None else wide * scale * weight
    return result.to(tensor.dtype).contiguous(), scale


def _rms_norm_backward(
    gradient: torch.Tensor,
    tensor: torch.Tensor,
    shape: list[int],
    scale: torch.Tensor,
    weight: torch.Tensor | None,
    wanted: list[bool],
) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    normed = tensor.to(_accumulation_dtype(tensor)) * scale
    weighted = gradient.to(normed.dtype) * (1 if weight is None else weight)
    along = (weighted * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    of_input = ((weighted - normed * along) * scale).to(tensor.dtype).contiguous()
    of_weight = None
    if weight is not None and wanted[1]:
        of_weight = (gradient * normed).reshape(-1, *shape).sum(0).to(weight.dtype)
    return of_input if wanted[0] else None, of_weight
