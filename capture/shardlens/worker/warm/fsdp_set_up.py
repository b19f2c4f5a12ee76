"""Takes the work that grows with the number of ranks out of FSDP2's set-up."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
import torch.distributed.fsdp
from torch.distributed.device_mesh import DeviceMesh


class Chunks:
    """FSDP2 splits each parameter for all ranks, and then looks at two of the pieces."""

    def __init__(self, tensor: torch.Tensor, count: int, dim: int) -> None:
        self._tensor = tensor
        self._count = count
        self._dim = dim

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> torch.Tensor:
        size = self._tensor.size(self._dim)
        length = -(-size // self._count)
        start = range(self._count)[index] * length
        if size and start >= size:
            return self._tensor.new_empty(0)
        return self._tensor.narrow(self._dim, start, min(length, size - start))


def skip_other_ranks() -> None:
    parameters: Any = sys.modules.get("torch.distributed.fsdp._fully_shard._fsdp_param")
    if hasattr(parameters, "_chunk_with_empty"):
        parameters._chunk_with_empty = Chunks
    if hasattr(DeviceMesh, "_concatenate"):
        _share_concatenated_meshes()
    _share_rank_lists()


def _share_rank_lists() -> None:
    """Each slice of a mesh would keep its own list of all ranks, which comparing two walks."""
    create = DeviceMesh.__init__

    @functools.wraps(create)
    def __init__(mesh: Any, /, *args: Any, **kwargs: Any) -> None:
        create(mesh, *args, **kwargs)
        ranks = getattr(getattr(mesh, "_root_mesh", None), "_flatten_rank_map", None)
        if ranks and ranks == mesh._flatten_rank_map:
            mesh._flatten_rank_map = ranks

    DeviceMesh.__init__ = __init__


def _share_concatenated_meshes() -> None:
    """Each parameter would get its own copy of the same mesh, with a list of all ranks in it."""
    concatenate = DeviceMesh._concatenate
    known: dict[tuple[int, ...], tuple[Any, DeviceMesh]] = {}

    def _concatenate(meshes: list[DeviceMesh]) -> DeviceMesh:
        if torch.compiler.is_compiling():
            return concatenate(meshes)
        key = tuple(map(id, meshes))
        if key not in known:
            # The parts are kept, so that their identities stay theirs.
            known[key] = (list(meshes), concatenate(meshes))
        return known[key][1]

    DeviceMesh._concatenate = staticmethod(_concatenate)
