"""Takes the work that grows with the number of ranks out of FSDP2's set-up."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed.fsdp
from torch.distributed.device_mesh import DeviceMesh

from shardlens.patching import resolution
from shardlens.patching.patches import Function, Patches
from shardlens.patching.table.worker import SHARED_MESHES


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
    patches = Patches()
    patches.set("torch.distributed.fsdp._fully_shard._fsdp_param:_chunk_with_empty", Chunks)
    if resolution.require(SHARED_MESHES):
        patches.replace("torch.distributed.device_mesh:DeviceMesh._concatenate", _sharing_results)
        patches.wrap("torch.distributed.device_mesh:DeviceMesh.__init__", _share_rank_list)


def _share_rank_list(create: Function, mesh: Any, /, *args: Any, **kwargs: Any) -> None:
    """Each slice of a mesh would make its own list of all ranks, which comparing two walks."""
    root, ranks = kwargs.get("_root_mesh"), kwargs.get("_rank_map")
    with Patches() as patches:
        if root is not None and ranks is root._rank_map and not torch.compiler.is_compiling():
            patches.set_own(ranks, "tolist", lambda: root._flatten_rank_map)
        create(mesh, *args, **kwargs)


def _sharing_results(concatenate: Function) -> Function:
    """Each parameter would get its own copy of the same mesh, with a list of all ranks in it."""
    known: dict[tuple[int, ...], tuple[Any, DeviceMesh]] = {}

    def _concatenate(meshes: list[DeviceMesh]) -> DeviceMesh:
        if torch.compiler.is_compiling():
            return concatenate(meshes)
        key = tuple(map(id, meshes))
        if key not in known:
            # The parts are kept, so that their identities stay theirs.
            known[key] = (list(meshes), concatenate(meshes))
        return known[key][1]

    return _concatenate
