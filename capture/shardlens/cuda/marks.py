"""Marks each storage with the device that it would be on. All of them are really on the CPU.

A mark is `HOST`, `PINNED` or a GPU of `gpu()`, and is compared by identity. A storage that has
none was made where the recorder could not see it, and its device is unknown.
"""

from __future__ import annotations

import functools
from typing import Any, TypeAlias

import torch

from shardlens.tensors.operators import PLAIN_TENSORS

Mark: TypeAlias = torch.device

HOST = torch.device("cpu")
PINNED = torch.device("cpu")
ATTRIBUTE = "_shardlens_device"
"""Of an `UntypedStorage`, whose Python object lives as long as the storage does."""

_storage_of = torch._C.TensorBase.untyped_storage


@functools.cache
def gpu(index: int) -> Mark:
    return torch.device("cuda", index)


def is_host(mark: Mark | None) -> bool:
    return mark is HOST or mark is PINNED


def is_gpu(mark: Mark | None) -> bool:
    return mark is not None and mark is not HOST and mark is not PINNED


def mark_of(tensor: torch.Tensor) -> Mark | None:
    return getattr(storage_under(tensor), ATTRIBUTE, None)


def set_mark(tensor: torch.Tensor, mark: Mark | None) -> None:
    """A storage never changes its device, so one that has a mark keeps it."""
    mark_storage(storage_under(tensor), mark)


def mark_storage(storage: torch.UntypedStorage | None, mark: Mark | None) -> None:
    if mark is not None and storage is not None:
        vars(storage).setdefault(ATTRIBUTE, mark)


def storage_under(tensor: Any) -> torch.UntypedStorage | None:
    """Of a DTensor or another wrapper, that of the first tensor inside. A sparse one has none."""
    try:
        if type(tensor) in PLAIN_TENSORS:
            return _storage_of(tensor)
        if hasattr(type(tensor), "__tensor_flatten__"):
            return storage_under(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
        with torch._C.DisableTorchFunction():
            return _storage_of(tensor)
    except (RuntimeError, AttributeError, TypeError, IndexError):
        # A wrapper may be asked before its `__init__` has run.
        return None
