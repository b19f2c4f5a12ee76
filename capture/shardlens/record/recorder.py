"""The dispatch mode that carries out and records every op, at DTensor level and at local level."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any, Protocol

import torch
from torch.distributed.tensor import DTensor

from shardlens.cluster.collectives import describe_operator
from shardlens.cuda.devices import disguised
from shardlens.cuda.marks import ATTRIBUTE, Mark, set_mark
from shardlens.cuda.viewers import asker_sees_gpu
from shardlens.record.calls import Call, Calls, freeze
from shardlens.record.communication import Communication
from shardlens.record.contexts import Contexts
from shardlens.record.dispatch_mode import DispatchMode
from shardlens.record.meshes import Meshes
from shardlens.record.modules import Modules
from shardlens.record.simulation import Simulation
from shardlens.record.stacks import NONE, Stacks
from shardlens.record.values import Value, Values, has_own_dispatch
from shardlens.record.writer import BATCH, Writer
from shardlens.tensors.executor import Executor
from shardlens.tensors.inference import selects_by_mask
from shardlens.tensors.made_up import may_be_about_values
from shardlens.tensors.operators import Operator, tensors_in
from shardlens.tensors.shape_only import is_large

FAILED_OP = "__shardlens_op__"
"""The attribute of an exception that holds the outermost op which it passed through."""
ON_MADE_UP = "__shardlens_made_up__"
"""The attribute that is true when an op refused numbers that were made up."""

_id_of = attrgetter("id")
_other_modes = torch._C._len_torch_dispatch_stack
_active_mode = torch._C._get_dispatch_mode
_is_excluded = torch._C._dispatch_tls_is_dispatch_key_excluded
_PYTHON = torch._C.DispatchKey.Python
_FAKE = torch._C._TorchDispatchModeKey.FAKE
_PROXY = torch._C._TorchDispatchModeKey.PROXY
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_DETACH = torch.ops.aten.detach.default
_META = torch.device("meta")
_COPIES = {"aten._to_copy.default", "aten.clone.default", "aten.copy_.default"}
_SET_UP_COLLECTIVES = ("broadcast", "scatter", "barrier")


class Observer(Protocol):
    """Takes over the execution of a run, which then has no made-up numbers."""

    def run(
        self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], context: int
    ) -> Any:
        """Carries out a local op. No dispatch mode is active."""

    def note(self, operator: Operator, call: int, args: Any, kwargs: Any, result: Any) -> None:
        """A local op has been carried out, and is the next to be written."""

    def enter(
        self, name: str, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], context: int
    ) -> None:
        """A DTensor-level op or a boundary (with no `function`) begins."""

    def leave(self, result: Any) -> None:
        """It has ended; `result` is None if it raised."""


class Recorder(DispatchMode):
    def __init__(self, simulation: Simulation, writer: Writer, observer: Observer | None) -> None:
        super().__init__()
        self.simulation = simulation
        self.writer = writer
        self.observer = observer
        self.executor = Executor(simulation.arena, simulation.devices.rewriting)
        self.stacks = Stacks(writer, simulation.code)
        self.meshes = Meshes(writer, simulation)
        self.values = Values(writer, self.meshes, simulation)
        self.calls = Calls(writer, self.meshes, simulation.backends)
        self.communication = Communication(
            simulation.peers, simulation.backends, self.values, writer
        )
        self.modules = Modules(writer, self.stacks, self.values)
        self.contexts = Contexts(writer, self.stacks, simulation.steps, simulation.devices)
        simulation.gpu.streams.count_ops = lambda: writer.ops
        simulation.gpu.streams.on_wait = self._write_wait
        self.paused = 0
        """While above 0, ops run as they are and nothing is recorded."""
        self.describes_ops = True
        """Without it, ops are carried out as ever, but have no places and no DTensor level."""
        self.enclosing: tuple[int, int] | None = None
        """The context and origin of the open DTensor-level op, which the ops inside share."""
        self.on_read: Callable[[torch.Tensor], None] | None = None
        """Called when Python reads a made-up value."""
        self.on_made_up_size: Callable[[list[torch.Tensor]], None] | None = None
        """Called with results whose sizes made-up values may have decided."""
        self.run_higher_order: Callable[..., Any] = self.run_inside
        self.largest_own_collective: int | None = None
        """The bytes of the largest one in a step that no DTensor, FSDP2 or DDP has started."""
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
        if self.enclosing is None:
            self._note_signs(operator, tensors, distributed)
        if distributed and not self.describes_ops and asked is None:
            return NotImplemented
        call = self.calls.of(operator, frozen, args, kwargs)
        if distributed:
            return self._run_distributed(operator, call, args, kwargs, tensors, asked)
        if operator.is_constant and self._devices.is_simulated and asker_sees_gpu(sys._getframe(1)):
            set_mark(tensors[0], self._devices.of_constants)
        if operator.is_pure_view and len(tensors) == 1 and not self.observer:
            return self._run_view(operator, call, args, kwargs, tensors[0])
        if operator.kind == "random" and self._devices.wants_cuda and self._devices.is_simulated:
            with self.simulation.gpu.drawing(tensors, kwargs, asked):
                return self._run_local(operator, call, args, kwargs, tensors, asked)
        return self._run_local(operator, call, args, kwargs, tensors, asked)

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

    def locate(self, creates: bool = False) -> tuple[int, int]:
        """The context and origin of an op that starts now."""
        if self.enclosing:
            return self.enclosing
        if not self.describes_ops:
            return NONE, NONE
        context = self.contexts.current(creates, sys._getframe(1))
        return context, self.contexts.place.op

    def enclose(
        self,
        call: int,
        inputs: list[Value],
        run: Callable[[], Any],
        outputs: Callable[[Any], list[Value]] | None = None,
        creates: bool = False,
    ) -> Any:
        """Records a DTensor-level op around `run()`. `outputs` picks them from its result."""
        outer = self.enclosing
        context, origin = self.enclosing = self.locate(creates)
        place = self.contexts.place
        writer = self.writer
        writer.records.append(("enter", call, context, origin, list(map(_id_of, inputs))))
        op = writer.ops
        writer.ops += 1
        results = None
        try:
            result = run()
            found = outputs(result) if outputs else map(self.values.of, tensors_in(result))
            results = list(map(_id_of, found))
            return result
        except BaseException as error:
            setattr(error, FAILED_OP, op)
            raise
        finally:
            writer.records.append(("leave", results))
            self.enclosing = outer
            if outer is None:
                self.contexts.claim_nodes(op, place)

    def observed(
        self,
        name: str,
        function: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        """Runs the inside of an enclosed op between the observer's `enter` and `leave`."""
        assert self.observer and self.enclosing
        self.observer.enter(name, function, args, kwargs, self.enclosing[0])
        result = None
        try:
            result = run()
            return result
        finally:
            self.observer.leave(result)

    def write_op(self, call: int, inputs: list[Value], outputs: list[Value] | None) -> int:
        """Records a local op that was carried out elsewhere."""
        return self._write(call, self.locate(), inputs, outputs)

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
        run = functools.partial(self.descend, operator.run, args, _naming(asked, kwargs))
        if self.observer:
            name, function = operator.name, operator.function
            run = functools.partial(self.observed, name, function, args, kwargs, run)
        inputs = list(map(self.values.of, tensors))
        return self.enclose(call.id, inputs, run, None, operator.kind in ("factory", "random"))

    def _run_view(
        self,
        operator: Operator,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensor: torch.Tensor,
    ) -> Any:
        """Most ops are views, which need little of what `_run_local` does."""
        values = self.values
        base = values.of_plain(tensor, None)
        location = self.enclosing or self.locate()
        try:
            result = operator.run(*args, **kwargs)
        except BaseException as error:
            self._write_failure(error, call, location, [tensor], [base])
            raise
        if type(result) is torch.Tensor and result is not tensor:
            outputs = [values.of_view(result, call.id, base)]
        else:
            outputs = self._values_of_results(tensors_in(result), [tensor], base.storage.made_up)
        if operator.function is _DETACH and tensor.requires_grad:
            base.storage.was_detached = True
        self._write(call.id, location, [base], outputs)
        return result

    def _run_local(
        self,
        operator: Operator,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        asked: Mark | None,
    ) -> Any:
        values = self.values
        inputs = list(map(values.of, tensors))
        kind = operator.kind
        communication = self.communication
        if values.in_flight and kind != "view" and (call.writes or not operator.ignores_operands):
            communication.before_use(inputs, waits=kind == "wait")
        if operator.function is _DETACH and tensors[0].requires_grad:
            inputs[0].storage.was_detached = True
        creates = kind == "factory" or kind == "random"
        location = self.enclosing or self.locate(creates)
        state = None
        if kind == "random":
            state = (kwargs.get("generator") or torch.default_generator).get_state()
        propagation = self.simulation.gpu.propagation
        device = None
        try:
            if kind != "view" or operator.changes_shape:
                marks = [value.storage.attributes.get(ATTRIBUTE) for value in inputs]
                device = propagation.device_of_results(operator, tensors, marks, asked)
            if self.observer:
                result = self.observer.run(operator, args, kwargs, location[0])
                self.observer.note(operator, call.id, args, kwargs, result)
                inferred = made_up = False
            else:
                shape_only = made_up = False
                for value in inputs:
                    shape_only |= value.storage.shape_only
                    made_up |= value.storage.made_up
                if creates and operator.ignores_operands:
                    shape_only, made_up = shape_only and bool(call.writes), False
                key = (call.id, *[value.type for value in inputs])
                if kind == "collective":
                    infer = functools.partial(
                        self.executor.infer_result, operator, args, kwargs, tensors, key
                    )
                    result = communication.start(operator, operator.bind(args, kwargs), infer)
                    inferred = False
                else:
                    result, inferred = self.executor.run(
                        operator, args, kwargs, tensors, key, shape_only
                    )
                made_up |= inferred
        except BaseException as error:
            self._write_failure(error, call, location, tensors, inputs)
            raise
        for position in call.writes if kind != "collective" else ():
            self._note_write(operator, tensors[position], inputs[position], inferred, made_up)
        results = tensors_in(result)
        if device is not None:
            propagation.mark_results(operator, results, device)
        outputs = self._values_of_results(results, tensors, made_up)
        op = self._write(call.id, location, inputs, outputs)
        if kind == "collective":
            communication.recorded(op)
        elif state is not None and outputs:
            values.digest_draw(outputs[0], state)
        elif kind == "read" and made_up and self.on_read:
            self.on_read(tensors[0])
        elif made_up and operator.has_sizes_from_values and self.on_made_up_size:
            is_gather = operator.name == "aten.index.Tensor" and not selects_by_mask(
                operator, tensors
            )
            if not is_gather:
                self.on_made_up_size(tensors_in(result))
        return result

    def _values_of_results(
        self, results: list[torch.Tensor], operands: list[torch.Tensor], made_up: bool
    ) -> list[Value]:
        of, known = self.values.of_plain, set(map(id, operands))
        return [of(tensor, None if id(tensor) in known else made_up) for tensor in results]

    def _write_failure(
        self,
        error: BaseException,
        call: Call,
        location: tuple[int, int],
        tensors: list[torch.Tensor],
        inputs: list[Value],
    ) -> None:
        setattr(error, FAILED_OP, self._write(call.id, location, inputs, None))
        made_up = [t for t, v in zip(tensors, inputs, strict=True) if v.storage.made_up]
        setattr(error, ON_MADE_UP, may_be_about_values(error, made_up))

    def _note_write(
        self, operator: Operator, tensor: torch.Tensor, value: Value, inferred: bool, made_up: bool
    ) -> None:
        storage = value.storage
        if operator.changes_shape:
            if (
                not storage.shape_only
                and self.values.storage_of(tensor.untyped_storage()) is storage
            ):
                self.values.resize(storage, tensor.untyped_storage().nbytes())
        elif made_up:
            storage.made_up = True
            storage.shape_only |= inferred and is_large(tensor.dtype, tensor.numel())
        elif not storage.shape_only and tensor.numel() * tensor.element_size() == storage.size:
            storage.made_up = False

    def _write(
        self, call: int, location: tuple[int, int], inputs: list[Value], outputs: list[Value] | None
    ) -> int:
        writer = self.writer
        results = None if outputs is None else list(map(_id_of, outputs))
        context, origin = location
        writer.records.append(("op", call, context, origin, list(map(_id_of, inputs)), results))
        op = writer.ops
        writer.ops += 1
        if self.enclosing is None:
            self.contexts.claim_nodes(op, self.contexts.place)
        if len(writer.records) > BATCH:
            writer.flush()
        return op


def _naming(device: Mark | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """For an op that is dispatched again, with the device that `rewrite` took out."""
    return kwargs if device is None else kwargs | {"device": disguised(device)}
