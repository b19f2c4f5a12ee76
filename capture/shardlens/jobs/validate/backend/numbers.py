"""Holds the tensors that the server refers to, and computes with them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch

from shardlens.jobs.validate.backend import native
from shardlens.jobs.validate.backend.program import read_axes

Numbers = dict[str, Any]
"""As in `server/analysis/validation/backend.h`: a kept tensor, or something of `parts`."""

_CHUNK = 1 << 16


class Batches:
    def __init__(self) -> None:
        self._batches: dict[int, list[torch.Tensor]] = {}
        self._numbers = itertools.count()

    def add(self, tensors: list[torch.Tensor]) -> int:
        number = next(self._numbers)
        self._batches[number] = tensors
        return number

    def release(self, batch: int) -> None:
        del self._batches[batch]

    def compute(self, numbers: Numbers) -> torch.Tensor:
        if "batch" in numbers:
            return self._batches[numbers["batch"]][numbers["index"]]
        parts = list(map(self.compute, numbers["parts"]))
        if "axes" in numbers:
            return native.assemble(read_axes(numbers["axes"]), parts)[0]
        if "keys" in numbers:
            keys = list(map(self.compute, numbers["keys"]))
            return _ordered(parts, keys, numbers["length"])
        dtype = torch.promote_types(parts[0].dtype, torch.float32)
        pairs = zip(parts, numbers["weights"], strict=True)
        return functools.reduce(torch.add, (part.to(dtype) * weight for part, weight in pairs))

    def replicas_agree(self, assembled: Numbers) -> bool:
        parts = list(map(self.compute, assembled["parts"]))
        return native.assemble(read_axes(assembled["axes"]), parts)[1]

    def first_equals(self, tensors: list[Numbers]) -> list[int]:
        distinct: dict[int, torch.Tensor] = {}
        firsts: list[int] = []
        for position, tensor in enumerate(map(self.compute, tensors)):
            alike = (at for at, seen in distinct.items() if tensor.dtype == seen.dtype)
            firsts.append(next((at for at in alike if tensor.equal(distinct[at])), position))
            distinct.setdefault(firsts[-1], tensor)
        return firsts

    def magnitudes(self, tensors: list[Numbers]) -> list[tuple[float, float]]:
        return [(norm_of(tensor), _largest(tensor)) for tensor in map(self.compute, tensors)]


def norm_of(tensor: torch.Tensor) -> float:
    """Of the finite elements."""
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        return math.hypot(*(float(part.nan_to_num(0, 0, 0).norm()) for part in _absolute(tensor)))


def as_json(value: Any) -> Any:
    """JSON has no infinity and no NaN, so those become texts."""
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(as_json, value))
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    return value


def _ordered(parts: list[torch.Tensor], keys: list[torch.Tensor], length: int) -> torch.Tensor:
    def joined(tensors: list[torch.Tensor]) -> torch.Tensor:
        flat = torch.cat([tensor.flatten().double() for tensor in tensors])
        return torch.nn.functional.pad(flat, (0, length - len(flat)))

    values, order = joined(parts).sort(stable=True)
    return values[joined(keys)[order].argsort(stable=True)]


def _largest(tensor: torch.Tensor) -> float:
    maxima = [part.max() for part in _absolute(tensor) if part.numel()]
    return float(torch.stack(maxima).max()) if maxima else 0.0


def _absolute(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """As doubles, in parts that stay in the processor's cache."""
    for part in tensor.flatten().split(_CHUNK):
        yield part.abs().double() if part.is_complex() else part.double().abs()
