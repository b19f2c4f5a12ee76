"""The dispatch mode that sees every op, at DTensor level and at local level, and sends it on."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlens.cluster.collectives import describe_operator
from shardlens.cuda.devices import disguised
from shardlens.cuda.marks import Mark, set_mark
from shardlens.cuda.viewers import asker_sees_gpu
from shardlens.record.calls import Call, Calls, freeze
from shardlens.record.communication import Communication
from shardlens.record.contexts import Contexts
from shardlens.record.dispatch_mode import DispatchMode
from shardlens.record.local_ops import LocalOps, Observer
from shardlens.record.meshes import Meshes
from shardlens.record.modules import Modules
from shardlens.record.op_log import OpLog
from shardlens.record.recipes import Recipes
from shardlens.record.simulation import Simulation
from shardlens.record.stacks import Stacks
from shardlens.record.values import Value, Values, has_own_dispatch
from shardlens.record.writer import Writer
from shardlens.tensors.operators import PLAIN_TENSORS, Operator

_other_modes = torch._C._len_torch_dispatch_stack
_active_mode = torch._C._get_dispatch_mode
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_PYTHON = torch._C.DispatchKey.Python
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PROXY = torch._C._TorchDispatchModeKey.PROXY
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_META = torch.device("meta")
_COPIES = {"aten._to_copy.default", "aten.clone.default", "aten.copy_.default"}
_SET_UP_COLLECTIVES = ("broadcast", "scatter", "barrier")


class Recorder(DispatchMode):
    def __init__(self, simulation: Simulation, writer: Writer, observer: Observer | None) -> None:
        super().__init__()
        self.simulation = simulation
        self.writer = writer
        self.observer = observer
        self.stacks = Stacks(writer, simulation.code)
        self.meshes = Meshes(writer, simulation)
        self.values = Values(writer, self.meshes, simulation)
        self.calls = Calls(writer, self.meshes, simulation.backends)
        self.communication = Communication(
            simulation.peers, simulation.backends, self.values, writer
        )
        self.modules = Modules(writer, self.stacks, self.values)
        self.contexts = Contexts(writer, self.stacks, simulation.steps, simulation.devices)
        self.log = OpLog(writer, self.contexts, self.values)
        self.local_ops = LocalOps(simulation, self.log, self.values, self.communication, observer)
        simulation.gpu.streams.count_ops = lambda: writer.ops
        simulation.gpu.streams.on_wait = self._write_wait
        self.paused = 0
        """While above 0, ops run as they are and nothing is recorded."""
        self.run_higher_order: Callable[..., Any] = self.run_inside
        self.largest_own_collective: int | None = None
        """The bytes of the largest one in a step that no DTensor, FSDP2 or DDP has started."""
        self._recipes = Recipes(simulation.patches, writer, self.local_ops)
        self._devices = simulation.devices
        self._thread = threading.get_ident()
        self._operators: dict[int, Operator] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The wrapper costs more than the recording; `hide_from_dynamo` has the same effect."""
        return False

    def __torch_dispatch__(
        self,
        function: Any,
        types: Sequence[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        if self.descending:
            self.descending = False
            return NotImplemented
        asked = None
        if kwargs:
            asked = self._devices.rewrite(kwargs, sys._getframe(1))
        else:
            kwargs = {}
        # A mode below this one traces or fakes, as DTensor's sharding propagation does.
        if self.paused or _other_modes():
            return function(*args, **kwargs)
        operator = self._operators.get(id(function))
        if operator is None:
            if isinstance(function, torch._ops.HigherOrderOperator):
                return self.run_higher_order(function, args, kwargs)
            operator = self._operators[id(function)] = describe_operator(function)
        distributed = False
        for kind in types:
            if kind is DTensor or issubclass(kind, DTensor):
                distributed = True
            elif has_own_dispatch(kind) and not any(issubclass(k, DTensor) for k in types):
                return NotImplemented
        if operator.is_silent:
            return operator.run(*args, **kwargs)
        tensors: list[torch.Tensor] = []
        frozen = freeze(args, kwargs, tensors)
        device = kwargs.get("device")
        if device == _META if device else tensors and tensors[0].is_meta:
            return NotImplemented if distributed else operator.run(*args, **kwargs)
        if operator.is_composite and not distributed:
            return self.run_inside(function._op_dk, (_COMPOSITE, *args), _naming(asked, kwargs))
        if operator.body and not distributed:
            return self.run_inside(operator.body, args, kwargs)
        if self.log.enclosing is None and not operator.is_pure_view:
            self._note_signs(operator, tensors, distributed)
        call = self.calls.of(operator, frozen, args, kwargs)
        if distributed:
            return self._run_distributed(operator, call, args, kwargs, tensors, asked)
        if operator.is_constant and self._devices.is_simulated and asker_sees_gpu(sys._getframe(1)):
            set_mark(tensors[0], self._devices.of_constants)
        inputs = [*map(self.values.of, tensors)]
        result = self.local_ops.run(operator, call, args, kwargs, tensors, inputs, asked)
        if self._recipes.is_learning:
            self._recipes.note(operator, call, args, kwargs, tensors, asked, result)
        return result

    @contextlib.contextmanager
    def pausing(self) -> Iterator[None]:
        self.paused += 1
        try:
            yield
        finally:
            self.paused -= 1

    def is_live(self) -> bool:
        """Whether the calling code is part of the run: not another thread, and not being traced."""
        return not (
            self.paused
            or (threading.get_ident() != self._thread and self.contexts.backward_frame is None)
            or _is_excluded(_PYTHON)
            or _active_mode(_FAKE) is not None
            or _active_mode(_PROXY) is not None
        )

    def is_traced_by_script(self) -> bool:
        """Whether the script is running its own code under `make_fx`."""
        is_main = threading.get_ident() == self._thread
        return not self.paused and is_main and _active_mode(_PROXY) is not None

    def observed(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        """Runs the inside of an enclosed op between the observer's `enter` and `leave`."""
        assert self.observer and self.log.enclosing
        self.observer.enter(name, function, args, kwargs, self.log.enclosing[0])
        result = None
        try:
            result = run()
            return result
        finally:
            self.observer.leave(result)

    def write_op(self, call: int, inputs: list[Value], outputs: list[Value] | None) -> int:
        """Records a local op that was carried out elsewhere."""
        return self.log.write(call, self.log.locate(), inputs, outputs)

    def _write_wait(self, waiter: int, stream: int, until: int) -> None:
        if self.is_live():
            fields = {"waiter": waiter, "stream": stream, "until": until}
            self.writer.fact("stream_wait", before=self.writer.ops, **fields)

    def _note_signs(self, operator: Operator, tensors: list[torch.Tensor], sharded: bool) -> None:
        if operator.collective:
            if operator.collective.kind not in _SET_UP_COLLECTIVES:
                self.contexts.computes(False)
            if self.contexts.training and not self.contexts.agent and not self.contexts.forced:
                size = sum(tensor.numel() * tensor.element_size() for tensor in tensors)
                self.largest_own_collective = max(size, self.largest_own_collective or 0)
        elif operator.kind == "compute" and not operator.written and operator.name not in _COPIES:
            builds_graph = torch.is_grad_enabled() and any(t.requires_grad for t in tensors)
            if builds_graph or sharded:
                self.contexts.computes(builds_graph)

    def _run_distributed(
        self,
        operator: Operator,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        asked: Mark | None,
    ) -> Any:
        values, is_plain = self.values, not self.observer and self._recipes.applies_to(operator)
        inputs, shards, shard_values, key = [], [], [], [call.id, asked]
        for tensor in tensors:
            if type(tensor) is DTensor and type(shard := tensor._local_tensor) in PLAIN_TENSORS:
                local, sharding = values.of(shard), values.sharding(tensor._spec)
                inputs.append(values.of_shard(sharding, local))
                shards.append(shard)
                shard_values.append(local)
                key += (sharding, local.type)
            else:
                inputs.append(values.of(tensor))
                is_plain = False
        run = functools.partial(self.descend, operator.run, args, _naming(asked, kwargs))
        if is_plain:
            run = functools.partial(self._recipes.run, (*key,), tensors, shards, shard_values, run)
        elif self.observer:
            name, function = operator.name, operator.function
            run = functools.partial(self.observed, name, function, args, kwargs, run)
        return self.log.enclose(call.id, inputs, run, None, operator.creates)


def _naming(device: Mark | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """For an op that is dispatched again, with the device that `rewrite` took out."""
    return kwargs if device is None else kwargs | {"device": disguised(device)}
