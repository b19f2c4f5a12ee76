"""Gives the script torch's fake process groups. Their collectives never reach them."""

from __future__ import annotations

import inspect
import os
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional
import torch.testing._internal.distributed.fake_pg

from shardlens.cluster.backends import GLOO, NCCL, Backends
from shardlens.cluster.peers import Peers
from shardlens.cluster.store import SharedStore
from shardlens.cuda.devices import Devices
from shardlens.patching.callers import TORCH_FOLDER, WORKER_FOLDER, called_by_torch, calling_file
from shardlens.patching.limit import SimulationLimit, wrong_world_size
from shardlens.patching.patches import Function, Patches

_C10D = "torch.distributed.distributed_c10d"
# The backward of its collectives depends on the backend.
_DIFFERENTIABLE = torch.distributed.nn.functional.__file__
# Its stages would refuse to tell each other their shapes.
_SCHEDULES = os.path.join(TORCH_FOLDER, "distributed", "pipelining", "schedules.py")
# It moves offloaded weights to a device that the group can broadcast from.
_STATE_DICTS = os.path.join(TORCH_FOLDER, "distributed", "_state_dict_utils.py")


class ProcessGroups:
    def __init__(self, peers: Peers, backends: Backends, devices: Devices, world_size: int) -> None:
        self._peers = peers
        self._backends = backends
        self._devices = devices
        self._world_size = world_size
        self._store = SharedStore(peers)

    def install(self, patches: Patches, ranks_per_host: int) -> None:
        def new_subgroups(original: Function, /, group_size: Any = None, *a: Any, **k: Any) -> Any:
            return original(ranks_per_host if group_size is None else group_size, *a, **k)

        patches.wrap(f"{_C10D}:init_process_group", self._init_process_group, everywhere=True)
        patches.wrap(f"{_C10D}:_new_process_group_helper", self._create_group)
        patches.wrap(f"{_C10D}:new_group", self._new_group, everywhere=True)
        patches.wrap(f"{_C10D}:new_subgroups", new_subgroups, everywhere=True)
        patches.wrap(f"{_C10D}:split_group", self._split_group, everywhere=True)
        patches.wrap(f"{_C10D}:barrier", _barrier, everywhere=True)
        patches.wrap(f"{_C10D}:monitored_barrier", self._monitored_barrier, everywhere=True)
        patches.wrap("torch.distributed:get_backend", self._get_backend)
        patches.wrap("torch.distributed:get_backend_config", _get_backend_config)
        patches.replace("torch.distributed:ProcessGroup._device_types", self._device_types)
        patches.replace("torch.distributed:TCPStore", self._store_class)
        patches.wrap("torch.distributed.rpc:init_rpc", _init_rpc)

    def _init_process_group(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        backend = str(given.get("backend") or "")
        self._backends.choose(None, backend)
        self._backends.connects_eagerly = given.get("device_id") is not None
        if NCCL in backend or self._backends.connects_eagerly:
            self._devices.ask_for_cuda()
        size = given.get("world_size", -1)
        if size not in (-1, self._world_size):
            raise wrong_world_size(size, self._world_size)
        if not given.get("store") and (given.get("init_method") or "env://").startswith("env:"):
            _require_variables(given)
        original("fake", rank=self._peers.rank(), world_size=self._world_size, store=self._store)
        # Real ranks find each other here, and scripts rely on that to order their use of files.
        self._peers.meet(dist.group.WORLD, "start", "barrier")

    def _create_group(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        for option in ("backend_options", "device_id"):
            kwargs.pop(option, None)
        group, *rest = original(*args[:3], dist.Backend("fake"), *args[4:], **kwargs)
        if isinstance(group, dist.ProcessGroup) and args[3] != "fake":
            self._backends.choose(args[5], str(args[3]))
        return group, *rest

    def _new_group(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        group = original(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            self._peers.name_group(group, group.group_name.isdigit() and not called_by_torch())
        return group

    def _split_group(
        self, _: Function, /, parent_pg: Any = None, split_ranks: Any = (), *a: Any, **k: Any
    ) -> Any:
        """Every member of the parent creates a group, so that their counts stay equal."""
        rank = self._peers.rank()
        ranks = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
        splits = [[ranks[index] for index in split] for split in split_ranks]
        own = next((split for split in splits if rank in split), None)
        group = dist.new_group(own or [rank], use_local_synchronization=True)
        return own and group

    def _monitored_barrier(self, _: Function, /, group: Any = None, *a: Any, **k: Any) -> None:
        is_member = group != dist.GroupMember.NON_GROUP_MEMBER
        if is_member and self._backends.for_objects(group) != GLOO:
            raise ValueError(
                "monitored_barrier requires a group with a CPU-capable backend (e.g. GLOO)."
            )
        dist.barrier(group)

    def _get_backend(self, original: Function, /, group: Any = None) -> Any:
        """torch keeps the true answer, which holds it away from the real backends."""
        backend = original(group)
        if torch.compiler.is_dynamo_compiling():
            return self._backends.asked_for(group) or NCCL
        caller = calling_file()
        is_told = caller == _SCHEDULES or (caller == _DIFFERENTIABLE and self._devices.wants_cuda)
        if caller.startswith(TORCH_FOLDER) and not is_told:
            return backend
        return self._backends.asked_for(group) or NCCL

    def _device_types(self, of_fake: property) -> property:
        """A fake group takes every device, and the rest of torch relies on the host being one."""

        def devices(group: dist.ProcessGroup) -> Any:
            if calling_file() == _STATE_DICTS and self._backends.for_objects(group) == NCCL:
                return [torch.device("cuda")]
            return of_fake.__get__(group)

        return property(devices)

    def _store_class(self, real: type) -> type:
        """Stays a class, for annotations and `isinstance`."""
        store = self._store

        class Creating(type):
            def __call__(cls, *args: Any, **kwargs: Any) -> Any:
                # Validation's own processes meet in a real one.
                is_own = sys._getframe(1).f_code.co_filename.startswith(WORKER_FOLDER)
                return real(*args, **kwargs) if is_own else dist.PrefixStore("tcp", store)

            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, real)

        return Creating(real.__name__, (), {"__module__": real.__module__})


def _require_variables(given: dict[str, Any]) -> None:
    """As torch's `env://` does: only torchrun sets them all."""
    needed = [name.upper() for name in ("rank", "world_size") if given.get(name, -1) == -1]
    for name in (*needed, "MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise ValueError(
                "Error initializing torch.distributed using env:// rendezvous: "
                f"environment variable {name} expected, but not set"
            )


def _get_backend_config(original: Function, /, group: Any = None) -> str:
    backend = dist.get_backend(group)
    return original(group) if backend == "fake" else _spell_config(backend)


@torch.compiler.assume_constant_result
def _spell_config(backend: str) -> str:
    return str(dist.BackendConfig(backend))


def _barrier(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    kwargs.pop("device_ids", None)
    return original(*args[:2], **kwargs)


def _init_rpc(_: Function, /, *args: Any, **kwargs: Any) -> None:
    raise SimulationLimit(
        "`torch.distributed.rpc` is not simulated",
        "give the target `args` with which the script leaves it out",
    )
