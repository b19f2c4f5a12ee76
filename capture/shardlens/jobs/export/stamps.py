"""Marks each node that AOT traces with its place, and with the DTensor op that it is part of.

An AOT graph holds only ops on shards. The marks are what gives it a DTensor level.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.distributed.tensor import DTensor
from torch.fx.experimental import proxy_tensor

from shardlens.jobs.export.places import Place, Places
from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.boundaries import AUTOGRAD_BOUNDARIES, IMPLICIT_REDISTRIBUTION
from shardlens.record.dispatch_mode import DispatchMode
from shardlens.tensors.operators import map_tensors, tensors_in

STAMP = "shardlens_stamp"
"""The key in a node's `meta` of its `Stamp`."""


class Operand(NamedTuple):
    """A tensor by the node of its shard. A plain tensor has no spec."""

    node: fx.Node | None
    spec: Any


@dataclass(eq=False)
class Compound:
    """An op on DTensors, or a boundary (docs/protocol.md), which has no `function`."""

    name: str
    place: Place
    inputs: list[Operand]
    function: Any = None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    outputs: list[Operand] = field(default_factory=list)


class Stamp(NamedTuple):
    place: Place
    compounds: tuple[Compound, ...]
    """The outermost first."""


@dataclass
class Marks:
    compounds: list[Compound] = field(default_factory=list)
    gradients: list[tuple[Operand, Operand]] = field(default_factory=list)
    """Forward values, each with the gradient that autograd delivered for it."""


@contextlib.contextmanager
def stamping(places: Places) -> Iterator[Marks]:
    """Stamps the nodes that are traced inside, and meanwhile fills what it yields."""
    patches, mode = Patches(), _Stamper(places)
    places.follow_tracing(patches, sys._getframe(2))
    patches.wrap("torch.fx.experimental.proxy_tensor:PythonKeyTracer.create_node", mode.create_node)
    for target, name in AUTOGRAD_BOUNDARIES.items():
        patches.wrap(target, mode.boundary(f"dtensor.{name}"))
    patches.wrap(IMPLICIT_REDISTRIBUTION, mode.redistribute_operand)
    events.backward.subscribe(patches, mode.watch_gradients)
    try:
        with mode:
            yield mode.marks
    finally:
        patches.undo()


class _Stamper(DispatchMode):
    def __init__(self, places: Places) -> None:
        super().__init__()
        self.marks = Marks()
        self._results: list[tuple[torch.Tensor, Operand]] = []
        self._places = places
        self._open: tuple[Compound, ...] = ()

    def __torch_dispatch__(
        self,
        function: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if self.descending:
            self.descending = False
            return NotImplemented
        if not any(issubclass(kind, DTensor) for kind in types):
            self._follow_blocks(str(function), args)
            return self._keep(function(*args, **kwargs))
        if not _is_tracing():
            return NotImplemented
        inputs = [_operand(tensor) for tensor in tensors_in([*args, *kwargs.values()])]
        compound = Compound(str(function), self._place(), inputs, function)
        compound.args, compound.kwargs = map_tensors(lambda _: HOLE, (args, kwargs))
        return self._enclose(compound, lambda: self.descend(function, args, kwargs))

    def create_node(self, original: Function, /, *args: Any, **kwargs: Any) -> fx.Node:
        node = original(*args, **kwargs)
        node.meta[STAMP] = Stamp(self._place(), self._open)
        return node

    def boundary(self, name: str) -> Function:
        def call(original: Function, context: Any, tensor: Any, /, *args: Any) -> Any:
            nested = self._open and self._open[-1].name == name
            if nested or not isinstance(tensor, torch.Tensor) or not _is_tracing():
                return original(context, tensor, *args)
            compound = Compound(name, self._place(), [_operand(tensor)])
            return self._enclose(compound, lambda: original(context, tensor, *args))

        return call

    def redistribute_operand(
        self, original: Function, local: Any, source: Any, target: Any, /, **kwargs: Any
    ) -> Any:
        if not self._open or source.tensor_meta is None:
            return original(local, source, target, **kwargs)
        inputs = [Operand(_node_of(local), source)]
        compound = Compound("dtensor.implicit_redistribute", self._place(), inputs)
        result = self._enclose(compound, lambda: original(local, source, target, **kwargs))
        spec = type(target)(target.mesh, target.placements, source.tensor_meta)
        compound.outputs = [Operand(_node_of(result), spec)]
        return result

    def watch_gradients(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """Only by now has autograd given the forward results their `grad_fn`."""
        for tensor, operand in self._results:
            if tensor.grad_fn and tensor._version == 0:
                arrive = functools.partial(self._note_gradient, operand, tensor.output_nr)
                tensor.grad_fn.register_prehook(arrive)
        self._results.clear()
        return original(*args, **kwargs)

    def _note_gradient(self, of: Operand, output: int, gradients: Sequence[Any]) -> None:
        if gradients[output] is not None:
            self.marks.gradients.append((of, _operand(gradients[output])))

    def _keep(self, result: Any) -> Any:
        if not self._open and _is_tracing() and torch._C._current_graph_task_id() == -1:
            self._results += [(tensor, _operand(tensor)) for tensor in tensors_in(result)]
        return result

    def _place(self) -> Place:
        return self._open[0].place if self._open else self._places.current()

    def _enclose(self, compound: Compound, run: Callable[[], Any]) -> Any:
        outer, self._open = self._open, (*self._open, compound)
        try:
            result = run()
            compound.outputs = [_operand(tensor) for tensor in tensors_in(result)]
        finally:
            self._open = outer
        self.marks.compounds.append(compound)
        self._keep(result)
        return result

    def _follow_blocks(self, name: str, args: tuple[Any, ...]) -> None:
        if name.startswith("profiler._record_function_enter"):
            self._places.enter_block(args[0])
        elif name.startswith("profiler._record_function_exit"):
            self._places.leave_block()


HOLE = torch.empty(0, device="meta")
"""Stands for a tensor among a compound's arguments."""


def _is_tracing() -> bool:
    """AOT first runs the model without a tracer, to learn about its outputs."""
    return proxy_tensor.get_proxy_mode() is not None


def _operand(tensor: torch.Tensor) -> Operand:
    if isinstance(tensor, DTensor):
        return Operand(_node_of(tensor._local_tensor), tensor._spec)
    return Operand(_node_of(tensor), None)


def _node_of(tensor: torch.Tensor) -> fx.Node | None:
    if isinstance(tensor, FunctionalTensor):
        tensor = tensor.from_functional()
    mode = proxy_tensor.get_proxy_mode()
    slot = mode and proxy_tensor.get_proxy_slot(tensor, mode.tracer, None)
    return slot.proxy.node if slot else None
