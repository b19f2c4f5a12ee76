"""CUDA's random generators, apart from the host's, and DTensor's use of them.

Like Philox, each is a seed and an offset that every draw advances. The numbers come from a CPU
generator, which is seeded with both for each draw.
"""

from __future__ import annotations

import contextlib
import functools
import struct
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import _functional_collectives

from shardlens import guard
from shardlens.cuda.devices import Devices, disguised
from shardlens.cuda.marks import HOST, Mark, gpu, is_gpu, set_mark
from shardlens.cuda.moves import is_tracing
from shardlens.patching.patches import Function, Patches

_SHARED_SEED = 0x5EED
_FIRST_UNSEEDED = 0xC0DA0000
_DEFAULT_SEED = 67280421310721
_STATE = struct.Struct("<QQ")
_OFFSET_OF_A_DRAW = 4
_Real = torch._C.Generator
_from_buffer = torch.frombuffer

_by_address: weakref.WeakValueDictionary[int, CudaGenerator] = weakref.WeakValueDictionary()
"""An op gets another Python object for the same generator."""


class CudaGenerator(torch._C.Generator):
    def __new__(cls, *_: Any) -> CudaGenerator:
        return super().__new__(cls)

    def __init__(self, index: int, seed: int = _DEFAULT_SEED, offset: int = 0) -> None:
        self._index, self._seed, self._offset = index, seed, offset
        _by_address[self._cdata] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return CudaGenerator, (self._index, self._seed, self._offset)

    @property
    def device(self) -> torch.device:
        return gpu(self._index)

    def manual_seed(self, seed: int) -> CudaGenerator:
        self._seed, self._offset = int(seed) % (1 << 64), 0
        return self

    def seed(self) -> int:
        return self.manual_seed(_Real().seed())._seed

    def initial_seed(self) -> int:
        return self._seed

    def get_offset(self) -> int:
        return self._offset

    def set_offset(self, offset: int) -> CudaGenerator:
        self._offset = offset
        return self

    def get_state(self) -> torch.Tensor:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            data = bytearray(_STATE.pack(self._seed, self._offset))
            state = _from_buffer(data, dtype=torch.uint8).clone()
        set_mark(state, HOST)
        return state

    def set_state(self, new_state: torch.Tensor) -> CudaGenerator:
        if new_state.dtype != torch.uint8:
            raise TypeError("RNG state must be a torch.ByteTensor")
        if new_state.numel() not in (_STATE.size, _STATE.size // 2):
            raise RuntimeError("RNG state is wrong size")
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            data = bytes(torch._C.TensorBase.tolist(new_state))
        self._seed, self._offset = _STATE.unpack(data.ljust(_STATE.size, b"\0"))
        return self

    def clone_state(self) -> CudaGenerator:
        return CudaGenerator(self._index, self._seed, self._offset)

    def graphsafe_get_state(self) -> CudaGenerator:
        return self.clone_state()

    def graphsafe_set_state(self, new_state: Any) -> CudaGenerator:
        self._seed, self._offset = new_state._seed, new_state._offset
        return self

    def next_key(self) -> int:
        """The seed for one draw."""
        self._offset += _OFFSET_OF_A_DRAW
        return zlib.crc32(_STATE.pack(self._seed, self._offset % (1 << 64)))


class _DefaultGenerator(CudaGenerator):
    """Unseeded processes differ from each other."""

    def __init__(self, index: int, rank: Callable[[], int]) -> None:
        super().__init__(index)
        del self._seed
        self._rank = rank

    @functools.cached_property
    def _seed(self) -> int:  # type: ignore[override]
        return _FIRST_UNSEEDED + self._rank()


class Generators:
    def __init__(self, devices: Devices, gpus: int, rank: Callable[[], int]) -> None:
        self._devices = devices
        self._defaults = tuple(_DefaultGenerator(i, rank) for i in range(gpus))

    def install(self, patches: Patches) -> None:
        patches.set("torch:Generator", _generator_class(self._devices))
        patches.set("torch.cuda:default_generators", self._defaults)
        patches.wrap("torch.utils.checkpoint:_get_device_module", _as_initialized)

    def install_for_dtensor(self, patches: Patches) -> None:
        random = "torch.distributed.tensor._random"
        patches.wrap(f"{random}:OffsetBasedRNGTracker", lambda _, *a, **k: _Tracker(self, *a, **k))

    def of(self, device: Any) -> CudaGenerator:
        return self._defaults[self._devices.index_of(device) % len(self._defaults)]

    def seed(self, seed: int | None, indices: Iterable[int]) -> None:
        seed = _Real().seed() if seed is None else seed
        for index in indices:
            self.of(index).manual_seed(seed)

    def restore(self, states: Iterable[torch.Tensor], first: Any) -> None:
        for index, state in enumerate(states, self._devices.index_of(first)):
            self.of(index).set_state(state)

    def mismatch(self, device: Mark | None, generator: Any) -> str:
        """What torch says of a generator that is not of the op's device, if it is not."""
        if generator is None or device is None:
            return ""
        found = "cuda" if generator._cdata in _by_address else "cpu"
        message = f"Expected a '{device.type}' device type for generator but found '{found}'"
        return "" if found == device.type else message

    @contextlib.contextmanager
    def drawing(self, device: Mark | None, generator: Any) -> Iterator[None]:
        """Around a random op, with no dispatch mode active."""
        if generator is not None:
            if own := _by_address.get(generator._cdata):
                _Real.manual_seed(own, own.next_key())
            yield
        elif is_gpu(device := self._devices.presumed(device)):
            host = torch.default_generator
            state = host.get_state()
            host.manual_seed(self.of(device).next_key())
            try:
                yield
            finally:
                host.set_state(state)
        else:
            yield


class _Tracker:
    """What DTensor asks of its `OffsetBasedRNGTracker`.

    Its first draw gives every GPU the state of rank 0's, and leaves the hosts' alone.
    """

    def __init__(self, generators: Generators, _: Any, run_state_sync: bool = True) -> None:
        self.distribute_region_enabled = True
        self._generators = generators
        if run_state_sync and not _functional_collectives._are_we_tracing():
            default = generators.of(None).manual_seed(_SHARED_SEED)
            state = torch.zeros(_STATE.size, dtype=torch.uint8, device=disguised(default.device))
            dist.distributed_c10d.broadcast(state, 0)

    @contextlib.contextmanager
    def _distribute_region(self, spec: Any, generator: Any = None) -> Iterator[None]:
        """CUDA moves the offset to the shard's place. Here each shard gets a seed instead."""
        if _functional_collectives._are_we_tracing():
            yield
            return
        places = zip(spec.placements, spec.mesh.get_coordinate() or (), strict=False)
        shard = [index for placement, index in places if hasattr(placement, "dim")]
        default = self._generators.of(None)
        key = (generator if isinstance(generator, CudaGenerator) else default).next_key()
        outer = default.clone_state()
        default.manual_seed(zlib.crc32(f"{key, shard}".encode()))
        try:
            yield
        finally:
            default.graphsafe_set_state(outer)


class _InitializedCuda:
    """Checkpointing keeps the GPU's random state only if it finds CUDA initialised."""

    _initialized = True

    def __getattr__(self, name: str) -> Any:
        return getattr(torch.cuda, name)


def _as_initialized(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    module = original(*args, **kwargs)
    return _InitializedCuda() if module is torch.cuda and not is_tracing() else module


def _generator_class(devices: Devices) -> type:
    class AnyGenerator(type):
        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, _Real)

    class Generator(metaclass=AnyGenerator):
        def __new__(cls, device: Any = "cpu") -> Any:
            guard.diverge()  # No hook sees its `seed`.
            device = devices.map_index(device)
            if str(device).startswith("cuda"):
                return CudaGenerator(device.index)
            return _Real(devices.really(device))

    return Generator
