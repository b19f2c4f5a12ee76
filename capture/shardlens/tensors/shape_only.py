"""Shape-only tensors: real CPU tensors over address space that is never touched."""

from __future__ import annotations

import ctypes
import mmap
from typing import NamedTuple

import torch

from shardlens.patching.limit import SimulationLimit

# Up to these many elements, tensors hold real numbers. Integers go much further because indices
# and masks decide shapes and control flow, and made-up ones raise false errors.
REAL_FLOATS = 1 << 16
REAL_INTEGERS = 1 << 24

_CPU = torch.device("cpu")
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if hasattr(mmap, "MAP_POPULATE") else 0)


class Layout(NamedTuple):
    """All that is known about a tensor that was not computed."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    span: int  # Elements of storage.

    @staticmethod
    def of(tensor: torch.Tensor) -> Layout:
        shape, strides = tuple(tensor.shape), tensor.stride()
        span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
        return Layout(tensor.dtype, shape, strides, span if all(shape) else 0)


def is_large(dtype: torch.dtype, elements: int, real_floats: int = REAL_FLOATS) -> bool:
    inexact = dtype.is_floating_point or dtype.is_complex
    return elements > (real_floats if inexact else REAL_INTEGERS)


class Arena:
    """Hands out distinct addresses, since libraries tell tensors apart by their data pointers.

    Reading them gives zeros and takes no memory, so the arena may wrap around.
    """

    def __init__(self) -> None:
        self._map = _reserve()
        self._start = ctypes.addressof(ctypes.c_char.from_buffer(self._map))
        self._used = 0

    def holds(self, storage: torch.UntypedStorage) -> bool:
        try:
            return 0 <= storage.data_ptr() - self._start < len(self._map)
        except RuntimeError:
            # A library's placeholder, which has no memory either.
            return True

    def storage(self, size: int) -> torch.UntypedStorage:
        if size > len(self._map):
            raise SimulationLimit(f"a tensor of {size >> 30} GiB does not fit the address space")
        if self._used + size > len(self._map):
            self._used = 0
        address = self._start + self._used
        self._used += -(-size // 512) * 512
        return torch._C._construct_storage_from_data_pointer(address, _CPU, size)

    def tensor(self, layout: Layout) -> torch.Tensor:
        storage = self.storage(layout.span * layout.dtype.itemsize)
        tensor = torch.empty(0, dtype=layout.dtype, device=_CPU)
        return tensor.set_(storage, 0, layout.shape, layout.strides)


def _reserve() -> mmap.mmap:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    for bits in range(44, 27, -2):
        try:
            return mmap.mmap(-1, 1 << bits, flags=flags)
        except OSError:
            continue
    raise SimulationLimit(
        "the system refuses to reserve address space for the simulated tensors",
        "raise `ulimit -v`, or set the sysctl vm.overcommit_memory to 0",
    )
