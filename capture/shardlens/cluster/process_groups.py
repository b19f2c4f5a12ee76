"""Gives the script process groups that talk to nobody."""

from __future__ import annotations

import hashlib
import inspect
import sys
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn.functional
import torch.testing._internal.distributed.fake_pg
from torch.distributed import distributed_c10d as c10d

from shardlens.cluster.peers import Peers
from shardlens.cuda.devices import Devices
from shardlens.patching.callers import TORCH_FOLDER, WORKER_FOLDER, calling_file
from shardlens.patching.limit import SimulationLimit, wrong_world_size
from shardlens.patching.patches import Function, Patches
from shardlens.request import Request
from shardlens.script.launch import local_world_size

# The backward of its collectives depends on the backend.
_DIFFERENTIABLE = torch.distributed.nn.functional.__file__


def install_process_groups(
    patches: Patches, request: Request, devices: Devices, peers: Peers
) -> None:
    asked: dict[str | None, str] = {}
    """The backend that the script named for a group; under None, for the world."""
    store = _Store(peers)

    def init_process_group(original: Function, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        asked.clear()
        if given.get("backend"):
            asked[None] = str(given["backend"])
        if "nccl" in str(given.get("backend")):
            devices.ask_for_cuda()
        size = given.get("world_size", -1)
        if size not in (-1, request.world_size):
            raise wrong_world_size(size, request.world_size)
        original("fake", rank=request.rank, world_size=request.world_size, store=store)

    def new_group(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        for option in ("backend_options", "device_id"):
            kwargs.pop(option, None)
        group, *rest = original(*args[:3], dist.Backend("fake"), *args[4:], **kwargs)
        if isinstance(group, dist.ProcessGroup) and args[3] != "fake":
            asked[args[5]] = str(args[3])
        return group, *rest

    def get_backend(original: Function, /, group: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return asked.get(None, "nccl")
        backend, caller = original(group), calling_file()
        if caller.startswith(TORCH_FOLDER) and not (
            caller == _DIFFERENTIABLE and devices.wants_cuda
        ):
            return backend
        return asked.get(group and group.group_name) or asked.get(None, "nccl")

    def get_backend_config(original: Function, /, group: Any = None) -> str:
        backend = dist.get_backend(group)
        return original(group) if backend == "fake" else str(dist.BackendConfig(backend))

    def open_store(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Validation's own ranks do meet."""
        is_own = sys._getframe(2).f_code.co_filename.startswith(WORKER_FOLDER)
        return original(*args, **kwargs) if is_own else dist.PrefixStore("tcp", store)

    def new_subgroups(original: Function, /, group_size: Any = None, *args: Any, **kw: Any) -> Any:
        return original(
            local_world_size(request) if group_size is None else group_size, *args, **kw
        )

    def split_group(
        _: Function, /, parent_pg: Any = None, split_ranks: Any = (), *args: Any, **kwargs: Any
    ) -> Any:
        ranks = dist.get_process_group_ranks(parent_pg or dist.group.WORLD)
        splits = [[ranks[index] for index in split] for split in split_ranks]
        own = next((split for split in splits if request.rank in split), None)
        return own and dist.new_group(own, use_local_synchronization=True)

    def barrier(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        kwargs.pop("device_ids", None)
        return original(*args[:2], **kwargs)

    def monitored_barrier(_: Function, /, group: Any = None, *args: Any, **kwargs: Any) -> None:
        dist.barrier(group)

    def init_rpc(_: Function, /, *args: Any, **kwargs: Any) -> None:
        raise SimulationLimit(
            "`torch.distributed.rpc` calls into other ranks, but a simulated rank runs alone",
            "give the target `args` with which the script leaves it out",
        )

    patches.wrap(getattr(dist, "rpc", None), "init_rpc", init_rpc)
    patches.wrap(c10d, "init_process_group", init_process_group, everywhere=True)
    patches.wrap(c10d, "_new_process_group_helper", new_group)
    patches.wrap(dist, "get_backend", get_backend)
    patches.wrap(dist, "get_backend_config", get_backend_config)
    patches.set(dist, "TCPStore", _called_through(dist.TCPStore, open_store))
    patches.wrap(c10d, "new_subgroups", new_subgroups, everywhere=True)
    patches.wrap(c10d, "split_group", split_group, everywhere=True)
    patches.wrap(c10d, "barrier", barrier, everywhere=True)
    patches.wrap(c10d, "monitored_barrier", monitored_barrier, everywhere=True)
    # The handles come from futures, which refuse a time limit, and there is no stream to block.
    patches.wrap(dist.Work, "wait", lambda original, work, *_, **__: original(work))
    patches.wrap(dist.Work, "block_current_stream", lambda *_: None)


def _called_through(real: type, create: Function) -> type:
    """Stays a class, for annotations and `isinstance`."""

    class Creating(type):
        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            return create(real, *args, **kwargs)

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, real)

    return Creating(real.__name__, (), {"__module__": real.__module__})


class _Store(dist.Store):
    """Holds what this rank and rank 0 have set, and never waits."""

    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers
        self._values: dict[str, bytes] = {}

    def set(self, key: str, value: str | bytes) -> None:
        self._values[key] = value.encode() if isinstance(value, str) else value
        self._peers.leave(_message_key(key), self._values[key])

    def get(self, key: str) -> bytes:
        value = self._find(key)
        if value is None:
            self._peers.missed = self._peers.missed or "Store.get"
        return value or b""

    def add(self, key: str, amount: int) -> int:
        total = int(self._find(key) or 0) + amount
        self.set(key, str(total))
        return total

    def check(self, keys: list[str]) -> bool:
        return all(self._find(key) is not None for key in keys)

    def wait(self, *args: Any) -> None:
        pass

    def _find(self, key: str) -> bytes | None:
        return self._values[key] if key in self._values else self._peers.collect(_message_key(key))


def _message_key(key: str) -> tuple[str, str]:
    return "store", hashlib.blake2b(key.encode(), digest_size=8).hexdigest()
