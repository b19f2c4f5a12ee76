"""Looks into DTensors."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor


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


def has_memory(local: torch.Tensor) -> bool:
    """FSDP frees a tensor's storage by resizing it, and whatever reads the tensor then crashes."""
    return local.untyped_storage().nbytes() > 0 or not local.numel()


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


def own_shard(full: torch.Tensor, like: DTensor) -> torch.Tensor:
    mesh = like.device_mesh
    for axis, index in enumerate(mesh.get_coordinate() or ()):
        placement: Any = like.placements[axis]
        if not placement.is_replicate():
            strips = full.chunk(int(getattr(placement, "split_factor", 1)), placement.dim)
            parts = [_chunk(strip, mesh.size(axis), placement.dim, index) for strip in strips]
            full = torch.cat(parts, placement.dim)
    return full


def _chunk(tensor: torch.Tensor, count: int, dim: int, index: int) -> torch.Tensor:
    chunks = tensor.chunk(count, dim)
    return chunks[index] if index < len(chunks) else tensor.narrow(dim, 0, 0)
