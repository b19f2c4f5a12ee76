"""Writes the types, values, calls and contexts of an FX graph, in which sizes may be symbolic."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import fx

from shardlens.cluster.collectives import describe_operator
from shardlens.jobs.export.places import Place, Region
from shardlens.jobs.export.stamps import HOLE
from shardlens.record.calls import Calls, freeze
from shardlens.record.meshes import describe_placement
from shardlens.record.recorder import Recorder
from shardlens.record.stacks import NONE
from shardlens.record.values import short_dtype
from shardlens.tensors.operators import Operator, tensors_in

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Value(NamedTuple):
    id: int
    storage: int


class Named(str):
    """An argument that is shown by a name: a symbolic size, a subgraph."""


class Tables:
    def __init__(self, recorder: Recorder) -> None:
        self.writer = recorder.writer
        self.values = 0
        """How many have been defined."""
        self._meshes = recorder.meshes
        self._calls = _Calls(recorder.writer, recorder.meshes)
        self._defined: dict[str, int] = {}
        self._operators: dict[Any, Operator] = {}

    def plain(self, tensor: torch.Tensor, base: Value | None = None) -> Value:
        """A new value, in the storage of `base` or in one of its own."""
        size = _example(tensor.numel()) * tensor.element_size()
        storage = base.storage if base else self.writer.define("storage", size)
        type = self._type(tensor.dtype, tensor.shape, tensor.stride())
        return self._value(type, storage, _example(tensor.storage_offset()), NONE)

    def distributed(self, local: Value, type: int) -> Value:
        return self._value(type, local.storage, 0, local.id)

    def type_of_spec(self, spec: Any) -> int:
        meta = spec.tensor_meta
        placements = [describe_placement(placement) for placement in spec.placements]
        mesh = self._meshes.mesh(spec.mesh)
        return self._type(meta.dtype, meta.shape, meta.stride, mesh=mesh, placements=placements)

    def context(self, place: Place, agent: str = "") -> int:
        phase = "backward" if place.backward else "forward"
        region = self._region(place.regions)
        return self.writer.intern(
            "context", place.frame, place.module, region, phase, 0, agent, place.recompute
        )

    def operator(self, function: Any) -> Operator | None:
        """None for what has no schema, such as a higher-order op."""
        if isinstance(function, torch._ops.OpOverload) and function not in self._operators:
            self._operators[function] = describe_operator(function)
        return self._operators.get(function)

    def call(self, function: Any, args: Any, kwargs: Any) -> int:
        """The arguments hold example values in place of nodes."""
        args, kwargs = fx.node.map_aggregate((tuple(args), dict(kwargs)), _concrete)
        if operator := self.operator(function):
            return self._calls.of(operator, freeze(args, dict(kwargs), []), args, kwargs).id
        return self._define("call", self._calls.without_schema(function, args, kwargs))

    def boundary(self, name: str) -> int:
        return self._calls.pseudo(name, "boundary")

    def _value(self, type: int, storage: int, offset: int, local: int) -> Value:
        self.values += 1
        return Value(self.writer.define("value", type, storage, offset, local, 0), storage)

    def _type(self, dtype: torch.dtype, shape: Any, strides: Any, **sharding: Any) -> int:
        record = {
            "dtype": short_dtype(dtype),
            "item_bytes": dtype.itemsize,
            "shape": [_example(size) for size in shape],
            "strides": [_example(stride) for stride in strides],
            **sharding,
        }
        symbols = ["" if str(size).isdigit() else str(size) for size in shape]
        return self._define("type", record | {"symbols": symbols} if any(symbols) else record)

    def _region(self, regions: tuple[Region, ...]) -> int:
        region = NONE
        for name, kind in regions:
            region = self._define("region", {"name": name, "kind": kind, "parent": region})
        return region

    def _define(self, tag: str, record: dict[str, Any]) -> int:
        key = f"{tag}{record}"
        if key not in self._defined:
            self._defined[key] = self.writer.define(tag, record)
        return self._defined[key]


class _Calls(Calls):
    def without_schema(self, function: Any, args: Any, kwargs: Any) -> dict[str, Any]:
        holes = itertools.count()
        space = getattr(function, "namespace", None) or "python"
        return {
            "name": f"{space}.{function.__name__}",
            "kind": "compute",
            "names": _parameter_names(function, len(args)),
            "args": [self._encode("", argument, holes) for argument in args],
            "kwargs": {name: self._encode("", value, holes) for name, value in kwargs.items()},
            "writes": [],
        }

    def _encode(self, name: str, value: Any, holes: Iterator[int]) -> Any:
        if isinstance(value, Named):
            return {"object": str(value)}
        if isinstance(value, dict):
            members = list(value.values())
            return (
                self._encode(name, members, holes) if tensors_in(members) else {"object": "{...}"}
            )
        return super()._encode(name, value, holes)


def _parameter_names(function: Any, count: int) -> list[str]:
    """A higher-order op has no schema, but its class may name what it is called with."""
    if not isinstance(function, torch._ops.HigherOrderOperator):
        return []
    parameters = inspect.signature(function.__call__).parameters.values()
    names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
    return [*names, *[""] * count][:count]


def _concrete(value: Any) -> Any:
    if isinstance(value, _SYMBOLIC):
        text = str(value)
        return int(text) if text.isdigit() else Named(text)
    if isinstance(value, torch.Tensor) and value is not HOLE:
        shape = [_example(size) for size in value.shape]
        return torch.empty(shape, dtype=value.dtype, device="meta")
    # A process group or a mesh that the graph takes as an input.
    return getattr(value, "real_obj", value)


def _example(size: Any) -> int:
    """The size in the script's own run; 0 where it depends on data."""
    return size if isinstance(size, int) else size.node.hint or 0
