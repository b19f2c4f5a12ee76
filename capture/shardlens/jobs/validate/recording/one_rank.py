"""Runs the script with all its meshes rewritten to ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from shardlens.cluster.calls import Call, Join, Message
from shardlens.cluster.link import LoneLink
from shardlens.patching.callers import called_by_torch
from shardlens.patching.limit import SimulationLimit
from shardlens.patching.patches import Function, Patches
from shardlens.request import Request


class AloneLink(LoneLink):
    """For a reference, which proves nothing once it gets what other ranks only might have sent."""

    def __init__(self, request: Request) -> None:
        super().__init__(request.rank, request.world_size)
        self._sizes: dict[int, int] = {}

    def tell(self, message: Message) -> None:
        if isinstance(message, Join):
            self._sizes[message.number] = len(message.name.ranks)
        elif (
            isinstance(message, Call)
            and self._sizes[message.group] > 1
            and message.kind != "barrier"
        ):
            raise SimulationLimit(f"it communicates by itself ({message.kind})")
        super().tell(message)


def shrink_meshes(patches: Patches, on_shrinking: Callable[[], None]) -> None:
    """`on_shrinking` is called when the script gets fewer ranks than it asks for."""

    def ones(sizes: Sequence[int]) -> tuple[int, ...]:
        if math.prod(sizes) > 1:
            on_shrinking()
        return (1,) * len(sizes)

    def init_mesh(original: Function, /, device_type: str, mesh_shape: Any, **options: Any) -> Any:
        return original(device_type, ones(mesh_shape), **options)

    def create(
        original: Function, owner: Any, /, device_type: str, mesh: Any = None, **kw: Any
    ) -> None:
        if mesh is not None:
            with torch._C._DisableTorchDispatch():
                mesh = torch.zeros(ones(torch.as_tensor(mesh).shape), dtype=torch.int, device="cpu")
        original(owner, device_type, mesh, **kw)

    def unflatten(
        original: Function, mesh: Any, /, dim: Any, mesh_sizes: Any, *rest: Any, **kw: Any
    ) -> Any:
        return original(mesh, dim, ones(mesh_sizes), *rest, **kw)

    def new_group(original: Function, /, ranks: Any = None, *rest: Any, **options: Any) -> Any:
        ones([len(ranks or ())])
        return original(ranks if called_by_torch() else [0], *rest, **options)

    meshes, c10d = "torch.distributed.device_mesh", "torch.distributed.distributed_c10d"
    patches.wrap(f"{meshes}:init_device_mesh", init_mesh, everywhere=True)
    patches.wrap(f"{meshes}:DeviceMesh.__init__", create)
    patches.wrap(f"{meshes}:DeviceMesh._unflatten", unflatten)
    patches.wrap(f"{c10d}:new_group", new_group, everywhere=True)
    # The script's modules are called again after its end.
    patches.wrap(f"{c10d}:destroy_process_group", lambda *_, **__: None, everywhere=True)
