"""Carries out and records an op on plain tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch

from shardlens.cuda.marks import ATTRIBUTE, Mark
from shardlens.record.calls import Call
from shardlens.record.communication import Communication
from shardlens.record.op_log import FAILED_OP, Location, OpLog
from shardlens.record.simulation import Simulation
from shardlens.record.values import Value, Values
from shardlens.tensors.executor import Executor
from shardlens.tensors.inference import selects_by_mask
from shardlens.tensors.made_up import may_be_about_values
from shardlens.tensors.operators import Operator, tensors_in
from shardlens.tensors.shape_only import is_large

ON_MADE_UP = "__shardlens_made_up__"
"""The attribute of an exception that is true when an op refused numbers that were made up."""

_DETACH = torch.ops.aten.detach.default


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


class LocalOps:
    """Runs with no dispatch mode active."""

    def __init__(
        self,
        simulation: Simulation,
        log: OpLog,
        values: Values,
        communication: Communication,
        observer: Observer | None,
    ) -> None:
        self.on_read: Callable[[torch.Tensor], None] | None = None
        """Called when Python reads a made-up value."""
        self.on_made_up_size: Callable[[list[torch.Tensor]], None] | None = None
        """Called with results whose sizes made-up values may have decided."""
        self._executor = Executor(simulation.arena, simulation.devices.rewriting)
        self._gpu = simulation.gpu
        self._devices = simulation.devices
        self._log = log
        self._values = values
        self._communication = communication
        self._observer = observer

    def run(
        self,
        operator: Operator,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        inputs: list[Value],
        asked: Mark | None,
    ) -> Any:
        """`inputs` are the values of the operands, and `asked` is what `device=` named."""
        if operator.function is _DETACH and tensors[0].requires_grad:
            inputs[0].storage.was_detached = True
        if not operator.is_pure_view or len(tensors) != 1 or self._observer:
            if (
                operator.kind == "random"
                and self._devices.wants_cuda
                and self._devices.is_simulated
            ):
                with self._gpu.drawing(tensors, kwargs, asked):
                    return self._compute(operator, call, args, kwargs, tensors, inputs, asked)
            return self._compute(operator, call, args, kwargs, tensors, inputs, asked)
        # Most ops are views, which need little of the rest.
        location = self._log.enclosing or self._log.locate()
        try:
            result = operator.run(*args, **kwargs)
        except BaseException as error:
            self._write_failure(error, call, location, tensors, inputs)
            raise
        if type(result) is torch.Tensor and result is not tensors[0]:
            outputs = [self._values.of_view(result, call.id, inputs[0])]
        else:
            made_up = inputs[0].storage.made_up
            outputs = self._values_of_results(tensors_in(result), tensors, made_up)
        self._log.write(call.id, location, inputs, outputs)
        return result

    def _compute(
        self,
        operator: Operator,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        inputs: list[Value],
        asked: Mark | None,
    ) -> Any:
        values, kind, communication = self._values, operator.kind, self._communication
        if values.in_flight and kind != "view" and (call.writes or not operator.ignores_operands):
            communication.before_use(inputs, waits=kind == "wait")
        location = self._log.enclosing or self._log.locate(operator.creates)
        state = None
        if kind == "random":
            state = (kwargs.get("generator") or torch.default_generator).get_state()
        propagation = self._gpu.propagation
        device = None
        shape_only = made_up = inferred = False
        marks, layouts = [], [call.id]
        for value in inputs:
            storage = value.storage
            shape_only |= storage.shape_only
            made_up |= storage.made_up
            marks.append(storage.attributes.get(ATTRIBUTE))
            layouts.append(value.type)
        if operator.creates and operator.ignores_operands:
            shape_only, made_up = shape_only and bool(call.writes), False
        key = tuple(layouts)
        try:
            if kind != "view" or operator.changes_shape:
                device = propagation.device_of_results(operator, tensors, marks, asked)
            if self._observer:
                result = self._observer.run(operator, args, kwargs, location[0])
                self._observer.note(operator, call.id, args, kwargs, result)
                made_up = False
            elif kind == "collective":
                infer = functools.partial(
                    self._executor.infer_result, operator, args, kwargs, tensors, key
                )
                result = communication.start(operator, operator.bind(args, kwargs), infer)
            else:
                result, inferred = self._executor.run(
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
        op = self._log.write(call.id, location, inputs, outputs)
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
                self.on_made_up_size(results)
        return result

    def _values_of_results(
        self, results: list[torch.Tensor], operands: list[torch.Tensor], made_up: bool
    ) -> list[Value]:
        of, known = self._values.of, set(map(id, operands))
        return [of(tensor, None if id(tensor) in known else made_up) for tensor in results]

    def _write_failure(
        self,
        error: BaseException,
        call: Call,
        location: Location,
        tensors: list[torch.Tensor],
        inputs: list[Value],
    ) -> None:
        setattr(error, FAILED_OP, self._log.write(call.id, location, inputs, None))
        made_up = [t for t, v in zip(tensors, inputs, strict=True) if v.storage.made_up]
        setattr(error, ON_MADE_UP, may_be_about_values(error, made_up))

    def _note_write(
        self, operator: Operator, tensor: torch.Tensor, value: Value, inferred: bool, made_up: bool
    ) -> None:
        storage = value.storage
        if operator.changes_shape:
            untyped = tensor.untyped_storage()
            if not storage.shape_only and self._values.storage_of(untyped) is storage:
                self._values.resize(storage, untyped.nbytes())
        elif made_up:
            storage.made_up = True
            storage.shape_only |= inferred and is_large(tensor.dtype, tensor.numel())
        elif not storage.shape_only and tensor.numel() * tensor.element_size() == storage.size:
            storage.made_up = False
