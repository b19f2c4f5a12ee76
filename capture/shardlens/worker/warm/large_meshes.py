"""Takes the work that grows with the number of ranks out of `DeviceMesh`."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardlens.patching import resolution
from shardlens.patching.callers import calling_frame
from shardlens.patching.patches import Function, Patches
from shardlens.patching.table.worker import LARGE_MESHES

_MANY_RANKS = 256
_MESH = "torch.distributed.device_mesh:DeviceMesh"


def skip_other_groups() -> None:
    if resolution.require(LARGE_MESHES):
        Patches().wrap(f"{_MESH}._init_one_process_group", _create_own_group)


def _create_own_group(create: Function, /, *args: Any, **kwargs: Any) -> Any:
    if dist.get_world_size() < _MANY_RANKS:
        return create(*args, **kwargs)
    _stop_walking_ranks()
    with Patches() as patches:
        patches.wrap("torch:Tensor.__iter__", _iterate)
        return create(*args, **kwargs)


def _iterate(original: Function, tensor: torch.Tensor) -> Any:
    is_of_groups = calling_frame().f_code.co_name == "_init_one_process_group" and tensor.ndim == 2
    return _own_rows(tensor) if is_of_groups else original(tensor)


def _own_rows(groups: torch.Tensor) -> Iterator[torch.Tensor]:
    """A rank creates every group of an axis. Those that it is not in only use up a name."""
    world, done = dist.distributed_c10d._world, 0
    for row in (groups == dist.get_rank()).any(1).nonzero().flatten().tolist():
        world.group_count += row - done
        done = row + 1
        yield groups[row]
    world.group_count += len(groups) - done


@functools.cache
def _stop_walking_ranks() -> None:
    """Comparing two meshes walks the list of all ranks, and so does Dynamo's copy of one."""
    known: dict[tuple[int, int], tuple[Any, Any, bool]] = {}

    def equal(original: Function, mesh: Any, other: Any) -> Any:
        if torch.compiler.is_compiling() or type(other) is not type(mesh):
            return original(mesh, other)
        key = (id(mesh), id(other))
        if key not in known:
            # Both are kept, so that their identities stay theirs.
            known[key] = (mesh, other, original(mesh, other))
        return known[key][2]

    def copy_deeply(mesh: Any, copies: dict[int, Any]) -> Any:
        copies[id(mesh._flatten_rank_map)] = mesh._flatten_rank_map
        clone = copies[id(mesh)] = copy.copy(mesh)
        vars(clone).update(copy.deepcopy(mesh.__getstate__(), copies))
        return clone

    Patches().wrap(f"{_MESH}.__eq__", equal)
    Patches().set_own(DeviceMesh, "__deepcopy__", copy_deeply)
