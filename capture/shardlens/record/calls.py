"""Interns an operator together with its arguments, leaving holes for the tensors."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardlens.cluster import collectives
from shardlens.cluster.backends import Backends
from shardlens.cluster.transfers import all_to_all_bytes
from shardlens.record.meshes import Meshes
from shardlens.record.values import USUAL_TENSORS, short_dtype
from shardlens.record.writer import Writer
from shardlens.tensors.operators import Operator, tensors_in

_AS_THEY_ARE = {int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}
_HOLE = object()


class Call(NamedTuple):
    id: int
    writes: list[int]


def freeze(args: Iterable[Any], kwargs: dict[str, Any], tensors: list[torch.Tensor]) -> Hashable:
    """Returns a key for a call's arguments, and appends their tensors to `tensors`."""
    key: list[Hashable] = [tuple(kwargs) if kwargs else None]
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind: Any = type(value)
        if kind in _AS_THEY_ARE:
            key.append(value)
        elif kind in USUAL_TENSORS or issubclass(kind, torch.Tensor):
            tensors.append(value)
            key.append(_HOLE)
        elif issubclass(kind, (list, tuple)):
            is_plain = _AS_THEY_ARE.issuperset(map(type, value))
            key.append((None, *value) if is_plain else freeze(value, {}, tensors))
        elif kind is dict:
            key.append(freeze((), value, tensors))
        elif kind is bool or kind is float:
            # Python takes 1, 1.0 and True for the same key.
            key.append((kind, value.hex() if kind is float else value))
        else:
            key.append((kind, _describe(value)))
    return tuple(key)


def _describe(value: Any) -> str:
    if isinstance(value, torch.ScriptObject):
        name = value._type().name()
        if name == "ReduceOp":
            return collectives.reduction_name(value)
        if name != "ProcessGroup":
            return name
        value = collectives.as_group(value)
    if isinstance(value, dist.ProcessGroup):
        return value.group_name
    return str(value) if isinstance(value, complex | int | float) else type(value).__name__


def _bytes_of(tensors: list[torch.Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


class Calls:
    def __init__(self, writer: Writer, meshes: Meshes, backends: Backends | None = None) -> None:
        self._writer = writer
        self._meshes = meshes
        self._backends = backends
        self._calls: dict[Hashable, Call] = {}

    def of(
        self, operator: Operator, frozen: Hashable, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Call:
        """`frozen` is the key of the arguments."""
        key: Hashable = (operator, frozen)
        if operator.collective:
            tensors = tensors_in([*args, *kwargs.values()])
            backend = self._backend(operator, operator.bind(args, kwargs))
            key = (key, backend, *((tensor.dtype, tensor.shape) for tensor in tensors))
        call = self._calls.get(key)
        if call is None:
            call = self._calls[key] = self._define(operator, args, kwargs)
        return call

    def pseudo(self, name: str, kind: str, inputs: int = 1, **fields: Any) -> int:
        """A call that is no operator: its arguments are its tensors."""
        key = (name, inputs, str(fields))
        if key not in self._calls:
            record = {
                "name": name,
                "kind": kind,
                "names": ["self", *(f"input{index}" for index in range(1, inputs))][:inputs],
                "args": [{"tensor": index} for index in range(inputs)],
                "kwargs": {},
                "writes": [],
            }
            self._calls[key] = Call(self._writer.define("call", record | fields), [])
        return self._calls[key].id

    def _define(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        arguments = operator.bind(args, kwargs)
        holes = itertools.count()
        encoded = {name: self._encode(name, value, holes) for name, value in arguments.items()}
        holes = itertools.count()
        positions = {
            name: [next(holes) for _ in tensors_in(value)] for name, value in arguments.items()
        }
        writes = sorted(at for name in operator.written for at in positions.get(name, ()))
        record = {
            "name": operator.name,
            "kind": operator.kind,
            "names": operator.names[: len(args)],
            "args": list(encoded.values())[: len(args)],
            "kwargs": {name: encoded[name] for name in kwargs},
            "writes": writes,
        }
        if operator.collective:
            record["collective"] = self._collective(operator, arguments, positions)
        return Call(self._writer.define("call", record), writes)

    def _collective(
        self, operator: Operator, arguments: dict[str, Any], positions: dict[str, list[int]]
    ) -> dict[str, Any]:
        collective = operator.collective
        assert collective
        group = collectives.group_of(arguments)
        # The side that every rank has: only the root has a scatter's list.
        counted = (
            collective.receives if collective.kind in ("scatter", "recv") else collective.sends
        )
        tensors = tensors_in(arguments.get(counted))
        size = _bytes_of(tensors)
        if operator.name == "c10d.allgather_.default":
            # The ranks' parts may be uneven.
            size = _bytes_of(tensors_in(arguments[collective.receives]))
        elif collective.kind in ("all_gather", "gather", "scatter"):
            size *= group.size()
        peer = arguments.get(collective.peer)
        if peer is not None and peer >= group.size():
            raise ValueError(f"invalid rank {peer}: the group's size is {group.size()}")
        record = {
            "kind": collective.kind,
            "group": self._meshes.group(group),
            "bytes": size,
            "dtype": short_dtype(tensors[0].dtype) if tensors else "",
            "reduce": collectives.reduction_name(arguments.get("reduce_op")),
            "peer": -1 if peer is None or peer < 0 else dist.get_global_rank(group, peer),
            "sends": positions.get(collective.sends, []),
            "backend": self._backend(operator, arguments),
            "tag": arguments.get("tag", 0),
        }
        if collective.kind == "all_to_all" and self._backends:
            record["sent"], record["received"] = all_to_all_bytes(arguments, collective.sends)
        return record

    def _backend(self, operator: Operator, arguments: dict[str, Any]) -> str:
        """An exported graph is run by none."""
        return self._backends.for_call(operator, arguments) if self._backends else ""

    def _encode(self, name: str, value: Any, holes: Iterator[int]) -> Any:
        if name in collectives.GROUP_PARAMETERS:
            return {"group": self._meshes.group(collectives.as_group(value))}
        if name == "reduce_op":
            return {"reduce": collectives.reduction_name(value)}
        if isinstance(value, torch.Tensor):
            return {"tensor": next(holes)}
        if isinstance(value, list | tuple):
            return [self._encode("", item, holes) for item in value]
        if isinstance(value, float) and not math.isfinite(value):
            return {"float": str(value)}
        if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
            return {"object": str(value)}
        if value is None or isinstance(value, int | float | str):
            return value
        if isinstance(value, torch.dtype):
            return {"dtype": short_dtype(value)}
        if isinstance(value, torch.device | torch.layout | torch.memory_format):
            return {type(value).__name__: str(value).removeprefix("torch.")}
        return {"object": _describe(value)}
