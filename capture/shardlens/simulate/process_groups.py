"""Gives the script process groups that talk to nobody."""

from __future__ import annotations

import inspect
from typing import Any

import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d
from torch.testing._internal.distributed.fake_pg import FakeStore

from shardlens.request import Request
from shardlens.simulate.devices import Devices
from shardlens.simulate.limit import wrong_world_size
from shardlens.simulate.patches import Function, Patches, called_by_torch


def install_process_groups(patches: Patches, request: Request, devices: Devices) -> None:
    asked = {"backend": "nccl"}

    def init_process_group(original: Function, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        backend = str(given.get("backend") or "nccl")
        asked["backend"] = backend
        if "nccl" in str(given.get("backend")):
            devices.ask_for_cuda()
        size = given.get("world_size", -1)
        if size not in (-1, request.world_size):
            raise wrong_world_size(size, request.world_size)
        original("fake", rank=request.rank, world_size=request.world_size, store=FakeStore())

    def new_group(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        for option in ("backend_options", "device_id"):
            kwargs.pop(option, None)
        return original(*args[:3], dist.Backend("fake"), *args[4:], **kwargs)

    def get_backend(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        backend = original(*args, **kwargs)
        return backend if called_by_torch() else asked["backend"]

    def barrier(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device_ids", None)
        return original(*args[:2], **kwargs)

    def monitored_barrier(_: Function, /, group: Any = None, *args: Any, **kwargs: Any) -> None:
        dist.barrier(group)

    patches.wrap(c10d, "init_process_group", init_process_group, everywhere=True)
    patches.wrap(c10d, "_new_process_group_helper", new_group)
    patches.wrap(dist, "get_backend", get_backend)
    patches.wrap(c10d, "barrier", barrier, everywhere=True)
    patches.wrap(c10d, "monitored_barrier", monitored_barrier, everywhere=True)
