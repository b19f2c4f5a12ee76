"""Carries out a rank's ops with real numbers, and keeps what their trace does not hold."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlens.jobs.validate.backend.calls import dtype_code, object_argument
from shardlens.jobs.validate.backend.lowering import Supplement, Tables
from shardlens.jobs.validate.backend.numbers import norm_of
from shardlens.jobs.validate.backend.program import Storage, View
from shardlens.jobs.validate.errors import own_code
from shardlens.jobs.validate.ranks.memory import Budget
from shardlens.jobs.validate.recording.given import Given
from shardlens.jobs.validate.recording.randomness import FullDraws
from shardlens.jobs.validate.recording.shards import (
    embedding_mask,
    has_memory,
    holds_numbers,
    local_of,
    ranks_of,
)
from shardlens.jobs.validate.recording.transfers import Transfers, allocate_result
from shardlens.patching.limit import SimulationLimit
from shardlens.record.communication import Pending
from shardlens.record.recorder import Recorder
from shardlens.record.values import Value, fingerprint, short_dtype
from shardlens.tensors.operators import Operator, tensors_in

Moment = tuple[int, int]
"""A value, and how many ops had begun."""

_RECORD_STREAM = torch.ops.aten.record_stream.default


class Observer:
    """The recorder's observer (`shardlens.record.local_ops.Observer`), once it is attached.

    A storage that no repeatable op made is a constant, and so is what a random draw or a call with
    a Python object leaves in a tensor.
    """

    def __init__(self, budget: Budget) -> None:
        self.tables = Tables()
        self.supplement = Supplement(first_op=0)
        self.mesh_ranks: dict[int, tuple[int, ...]] = {}
        self.masks: dict[int, int] = {}
        self.norm_orders: dict[str, float] = {}
        self.none_results: dict[int, list[int]] = {}
        self.handled_ops: list[int] = []
        self.witnesses: list[tuple[Moment, int, float]] = []
        self.got_made_up = False
        self.given = Given([], [])
        self._is_given = False
        """The result of the op that is being written was handed to it."""
        self._budget = budget
        self._allocated = 0
        self._draws = FullDraws()
        self._takes_object: dict[int, bool] = {}
        self._open: list[tuple[int, Any, Any]] = []
        """The op, operator and first argument of each DTensor-level op that has begun."""
        self._computed: set[int] = set()
        """The new storages of the op that is being written, unless their bytes are to be kept."""
        self._written_at: dict[int, int] = {}
        self._witnessed: set[tuple[int, int]] = set()

    def attach(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._values = recorder.values
        self._values.on_value = self._define
        recorder.meshes.on_mesh = self._note_mesh
        recorder.communication.on_landing = self._note_landing
        self._transfers = Transfers(recorder, lambda: self.supplement)

    def end_program(self) -> Supplement:
        """What runs after this is another program, to which all tensors so far are constants."""
        ended = self.supplement
        ended.end_op = self._recorder.writer.ops
        self.supplement = Supplement(first_op=ended.end_op)
        self._allocated = 0
        self._values.forget_storages()
        return ended

    def moment(self, tensor: torch.Tensor) -> Moment:
        return self._values.of(tensor).id, self._recorder.writer.ops

    def state_of(self, tensor: torch.Tensor) -> tuple[int, int]:
        """Changes whenever an op writes to the tensor."""
        value = self._values.of(tensor)
        return value.id, self._written_at.get(value.storage.id, -1)

    def witness(self, tensor: torch.Tensor, context: int) -> Moment:
        """A moment whose norm is kept, to tell whether the backend reproduces this run."""
        moment, state, local = self.moment(tensor), self.state_of(tensor), local_of(tensor)
        is_there = (
            has_memory(local) and self._values.of(local).storage not in self._values.in_flight
        )
        if is_there and state not in self._witnessed and moment[0] not in self.masks:
            self._witnessed.add(state)
            self.witnesses.append((moment, context, norm_of(local)))
        return moment

    def copy_of(self, tensor: torch.Tensor) -> torch.Tensor:
        """This rank's numbers, once they have arrived."""
        self._recorder.communication.before_use([self._values.of(tensor)], waits=True)
        with torch._C._DisableTorchDispatch():
            dense = local_of(tensor).detach().resolve_conj().resolve_neg()
            return dense.clone(memory_format=torch.contiguous_format)

    def run(self, operator: Operator, args: Any, kwargs: Any, context: int) -> Any:
        operands = tensors_in([*args, *kwargs.values()])
        _refuse_other_layouts(operands)
        with own_code:
            self._write_given()
        self._is_given = False
        if operator.kind == "wait":
            return args[0]
        if operator.collective:
            allocate = functools.partial(allocate_result, operator, args, kwargs)
            return self._recorder.communication.start(
                operator, operator.bind(args, kwargs), allocate
            )
        if operator.takes_sizes and operator.kind in ("factory", "random"):
            self._budget.expect(operator.bind(args, kwargs))
        if operator.kind == "random" and self._open and self._open[0][1] is operator.function:
            whole = self._open[0][2]
            if isinstance(whole, DTensor) and self._draws.applies(operator, args, whole):
                return self._draws.draw(operator, args, kwargs, whole)
        # DDP's set-up writes integers into tensors by their address.
        if operator.kind == "read" and not self._open and operands[0].is_floating_point():
            with own_code:
                self.witness(operands[0], context)
        result = operator.function(*args, **kwargs)
        if self._recorder.log.enclosing is not None:
            return result
        with own_code:
            replaced = self.given.replace(operator, self._recorder.contexts.place.frame, result)
        self._is_given = replaced is not None
        return replaced if self._is_given else result

    def note(self, operator: Operator, call: int, args: Any, kwargs: Any, result: Any) -> None:
        if operator.kind in ("view", "wait", "read") or operator.function is _RECORD_STREAM:
            return
        results = tensors_in(result)
        _refuse_other_layouts(results)
        with own_code:
            op, arguments = self._recorder.writer.ops, operator.bind(args, kwargs)
            written = tensors_in([arguments.get(name) for name in operator.written])
            for tensor in written:
                self._written_at[self._values.of(tensor).storage.id] = op
            draws = operator.kind == "random" or bool(arguments.get("dropout_p"))
            has_meta = any(tensor.is_meta for tensor in tensors_in(list(arguments.values())))
            if operator.is_empty:
                # Uninitialised memory would differ between ranks and runs.
                for tensor in results:
                    tensor.zero_()
            elif operator.collective:
                pass
            elif draws or has_meta or self._is_given or self._has_object_argument(call):
                return self._keep_results(op, results, written, draws)
            else:
                self.supplement.repeatable[op] = _none_positions(result)
            memories = [tensor.untyped_storage() for tensor in results]
            self._computed = {m._cdata for m in memories if not self._values.storage_of(m)}
            if operator.collective:
                self._transfers.add(operator, self._record_of(call), arguments, result)
        return None

    def enter(self, name: str, function: Any, args: Any, kwargs: Any, context: int) -> None:
        op = self._recorder.writer.ops - 1
        with own_code:
            if function in DTensor._op_dispatcher._custom_op_handlers:
                self.handled_ops.append(op)
            if not self._open and name == "dtensor.from_local" and holds_numbers(args[0]):
                self.witness(args[0], context)
        self._open.append((op, function, args[0] if args else None))

    def leave(self, result: Any) -> None:
        op = self._open.pop()[0]
        if self._open:
            return
        with own_code:
            if nones := _none_positions(result):
                self.none_results[op] = nones
            for tensor in tensors_in(result):
                if isinstance(tensor, DTensor):
                    self._note_placements(tensor)

    def _write_given(self) -> None:
        ops = self._recorder.writer.ops
        for _, storage, offset, strides, numbers in self.given.write_due(ops):
            dtype, sizes = dtype_code(short_dtype(numbers.dtype)), tuple(numbers.shape)
            window = View(storage, dtype, offset, sizes, tuple(strides), False, False)
            self.supplement.overwritten.setdefault(ops - 1, []).append((window, numbers))

    def _note_mesh(self, number: int, mesh: Any) -> None:
        with own_code:
            self.mesh_ranks[number] = ranks_of(mesh)

    def _note_placements(self, tensor: DTensor) -> None:
        if (mask := embedding_mask(tensor)) is not None:
            self.masks[self._values.of(tensor).id] = self._values.of(mask).id
        for placement in tensor.placements:
            if hasattr(placement, "norm_type"):
                self.norm_orders[str(placement)] = float(placement.norm_type)

    def _note_landing(self, pending: Pending) -> None:
        with own_code:
            self.got_made_up |= any(
                storage.made_up and storage.size for storage in pending.storages
            )
            self._transfers.arrive(pending.op)

    def _record_of(self, call: int) -> dict[str, Any]:
        if call >= len(self.tables["call"]):
            self._recorder.writer.flush()
        return self.tables["call"][call][1]

    def _has_object_argument(self, call: int) -> bool:
        if call not in self._takes_object:
            self._takes_object[call] = object_argument(self._record_of(call)) is not None
        return self._takes_object[call]

    def _keep_results(
        self, op: int, results: list[torch.Tensor], written: list[torch.Tensor], draws: bool
    ) -> None:
        written = [tensor for tensor in written if not tensor.is_meta]
        kept = [(self._values.of(tensor).id, self.copy_of(tensor)) for tensor in written]
        self.supplement.overwritten[op] = list(kept)
        for value, numbers in kept if draws else ():
            self._recorder.writer.write("digest", value, fingerprint(numbers), False)

    def _define(self, value: Value, tensor: torch.Tensor) -> None:
        """A plain tensor has become a value of the trace."""
        supplement, storage = self.supplement, value.storage
        with own_code:
            if tensor.is_conj() or tensor.is_neg():
                supplement.lazy_values[value.id] = (tensor.is_conj(), tensor.is_neg())
            if storage.id in supplement.storages:
                return
            memory, data = tensor.untyped_storage(), None
            self.given.note_storage(storage.id, memory)
            is_constant = memory._cdata not in self._computed
            self._computed.discard(memory._cdata)
            if storage.meta:
                return
            if is_constant:
                data = _bytes_of(memory)
                self._recorder.writer.write("digest", value.id, fingerprint(data), False)
            supplement.storages[storage.id] = Storage(not tensor.is_cpu, data)
            self._allocated += memory.nbytes()
        self._budget.check(self._allocated)


def _refuse_other_layouts(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
            raise SimulationLimit(
                "the backend runs no sparse, nested or quantized tensors",
                "choose dense tensors for validation with `validate-args`",
            )


def _none_positions(result: Any) -> list[int]:
    """A trace lists only the tensors among an op's results, and the backend these too."""

    def flatten(value: Any) -> list[Any]:
        if isinstance(value, list | tuple):
            return [leaf for item in value for leaf in flatten(item)]
        return [value] if value is None or isinstance(value, torch.Tensor) else []

    leaves = flatten(result) if isinstance(result, list | tuple) else []
    return [position for position, leaf in enumerate(leaves) if leaf is None]


def _bytes_of(memory: torch.UntypedStorage) -> torch.Tensor:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        data = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
        return data.to(device="cpu", copy=True)
