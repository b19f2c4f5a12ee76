"""Reads the layout of a DTensor."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor

from shardlens.jobs.validate.outline import Spread
from shardlens.jobs.validate.program import Axis, AxisKind


def local_of(tensor: torch.Tensor) -> torch.Tensor:
    """The plain tensor that holds this rank's numbers."""
    if isinstance(tensor, DTensor):
        tensor = tensor._local_tensor
    return tensor.elem if isinstance(tensor, AsyncCollectiveTensor) else tensor


def holds_numbers(tensor: torch.Tensor) -> bool:
    """False on the meta device, off the mesh, and for subclasses that wrap other tensors."""
    if isinstance(tensor, DTensor) and tensor.device_mesh.get_coordinate() is None:
        return False
    local = local_of(tensor)
    plain = type(local).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    return plain and not local.is_meta


class Spreads:
    def __init__(self) -> None:
        self._known: dict[Any, Spread] = {}

    def of(self, tensor: torch.Tensor) -> Spread | None:
        if not isinstance(tensor, DTensor):
            return None
        spec = tensor._spec
        if spec not in self._known:
            mesh = spec.mesh
            names = mesh.mesh_dim_names or [f"dim{axis}" for axis in range(mesh.ndim)]
            axes = tuple(_axis(p, mesh.size(axis)) for axis, p in enumerate(spec.placements))
            self._known[spec] = Spread(ranks_of(mesh), tuple(names), axes, tuple(spec.shape))
        return self._known[spec]


def ranks_of(mesh: Any) -> tuple[int, ...]:
    with torch._C._DisableTorchDispatch():
        return tuple(mesh.mesh.flatten().tolist())


def embedding_mask(tensor: torch.Tensor) -> torch.Tensor | None:
    """The rows of a looked-up embedding that belong to other ranks, and count as zeros."""
    for placement in tensor.placements if isinstance(tensor, DTensor) else ():
        mask = getattr(getattr(placement, "mask_buffer", None), "data", None)
        if mask is not None:
            return mask
    return None


def own_shard(full: torch.Tensor, spread: Spread, coordinate: list[int]) -> torch.Tensor:
    for axis, index in zip(spread.axes, coordinate, strict=True):
        if axis.kind == AxisKind.SHARD:
            strips = full.chunk(axis.split_factor, axis.dim)
            full = torch.cat([_chunk(strip, axis, index) for strip in strips], axis.dim)
    return full


def _chunk(tensor: torch.Tensor, axis: Axis, index: int) -> torch.Tensor:
    chunks = tensor.chunk(axis.size, axis.dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(axis.dim, 0, 0)


def _axis(placement: Any, size: int) -> Axis:
    if placement.is_replicate():
        return Axis(AxisKind.REPLICATE, size)
    if not placement.is_partial():
        return Axis(AxisKind.SHARD, size, placement.dim, int(getattr(placement, "split_factor", 1)))
    order = float(getattr(placement, "norm_type", 1))
    if hasattr(placement, "norm_type") and order not in (0, 1):
        return Axis(AxisKind.PARTIAL, size, reduce="norm", order=order)
    return Axis(AxisKind.PARTIAL, size, reduce=placement.reduce_op)
