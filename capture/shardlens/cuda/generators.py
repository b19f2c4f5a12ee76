"""DTensor's random numbers as on CUDA, where replicas draw the same ones and shards their own."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Iterator
from importlib import import_module
from typing import Any

import torch
import torch.distributed as dist

from shardlens.patching.patches import Function, Patches

_SHARED_SEED = 0x5EED
_PHILOX_STATE_BYTES = 16


class Generators:
    """The CPU's generator draws for the GPU too.

    DTensor's first draw gives every GPU the state of rank 0's, and leaves the hosts' alone. From
    then until the script seeds again, the host's state is kept aside here.
    """

    def __init__(self) -> None:
        self._host_state: torch.Tensor | None = None
        self._draws = 0
        self.is_tracing: Function = bool

    def install(self, patches: Patches) -> None:
        def seed(original: Function, /, *args: Any) -> None:
            self._host_state, self._draws = None, 0
            original(*args)

        self.is_tracing = import_module("torch.distributed._functional_collectives")._are_we_tracing
        random = import_module("torch.distributed.tensor._random")
        patches.wrap(random, "is_rng_supported_mesh", lambda *_: True, everywhere=True)
        patches.wrap(random, "OffsetBasedRNGTracker", lambda _, *a, **k: _Tracker(self, *a, **k))
        patches.wrap(torch.cuda, "manual_seed_all", seed)

    @contextlib.contextmanager
    def drawing_on_host(self) -> Iterator[None]:
        if self._host_state is None or torch.utils._device.CURRENT_DEVICE is not None:
            yield
            return
        with _keeping_state():
            torch.set_rng_state(self._host_state)
            yield
            self._host_state = torch.get_rng_state()

    def synchronize(self) -> None:
        with torch._C._DisableTorchDispatch():
            self._host_state = torch.get_rng_state()
            torch.default_generator.manual_seed(_SHARED_SEED)
        dist.distributed_c10d.broadcast(torch.zeros(_PHILOX_STATE_BYTES, dtype=torch.uint8), 0)

    @contextlib.contextmanager
    def drawing_shard(self, spec: Any, generator: torch.Generator | None = None) -> Iterator[None]:
        """CUDA moves a counter to the shard's offset. Here each shard gets a seed instead."""
        if self.is_tracing():
            yield
            return
        places = zip(spec.placements, spec.mesh.get_coordinate() or (), strict=False)
        shard = [index for placement, index in places if hasattr(placement, "dim")]
        seed = (generator or torch.default_generator).initial_seed()
        self._draws += 1
        with _keeping_state(), Patches() as on_device:
            on_device.set(self, "_host_state", None)
            torch.default_generator.manual_seed(zlib.crc32(f"{seed, self._draws, shard}".encode()))
            yield


class _Tracker:
    """What DTensor asks of its `OffsetBasedRNGTracker`."""

    def __init__(self, generators: Generators, _: Any, run_state_sync: bool = True) -> None:
        self.distribute_region_enabled = True
        self._distribute_region = generators.drawing_shard
        if run_state_sync and not generators.is_tracing():
            generators.synchronize()


@contextlib.contextmanager
def _keeping_state() -> Iterator[None]:
    with torch._C._DisableTorchDispatch():
        restore = functools.partial(torch.set_rng_state, torch.get_rng_state())
    try:
        yield
    finally:
        with torch._C._DisableTorchDispatch():
            restore()
