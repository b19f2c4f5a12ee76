"""Lowers ops on plain tensors, as they run, to a program for the backend."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from shardlens.jobs.validate.arguments import Unspeakable, dtype_code, spell_call
from shardlens.jobs.validate.program import (
    Argument,
    ArgumentKind,
    Call,
    Collective,
    Instruction,
    InstructionKind,
    Program,
    Storage,
    View,
)
from shardlens.patching.limit import SimulationLimit
from shardlens.tensors.operators import Operator, tensors_in

_Key = TypeVar("_Key", bound=Hashable)
_COPY = Call(
    "aten::copy_",
    "",
    (
        Argument(ArgumentKind.TENSOR, 0),
        Argument(ArgumentKind.TENSOR, 1),
        Argument(ArgumentKind.DEFAULT),
    ),
)


class ProgramBuilder:
    """A tensor is described anew at each use, so changes of its shape or storage need no tracking.

    A storage that no op made becomes a constant. So do the results of an op that cannot be run
    again with the same outcome: a random draw, or a call with a Python object.
    """

    def __init__(self, rank: int) -> None:
        self.rank = rank
        self.storages: list[Storage] = []
        self.views: list[View] = []
        self.instructions: list[Instruction] = []
        self.allocated_bytes = 0
        self.written_at: dict[int, int] = {}
        """For a storage, the number of instructions after its last change."""
        self._storage_ids: dict[int, int] = {}
        self._addresses_in_use: list[StorageWeakRef] = []
        self._view_ids: dict[View, int] = {}
        self._calls: dict[Call, int] = {}
        self._collectives: dict[Collective, int] = {}
        self._probes = 0

    def program(self) -> Program:
        calls, collectives = list(self._calls), list(self._collectives)
        return Program(self.rank, self.storages, self.views, calls, collectives, self.instructions)

    def run(self, operator: Operator, args: Any, kwargs: Any, random: bool) -> tuple[Any, Any]:
        """Carries out an op. Returns its result, and its `Call` unless it made constants."""
        arguments = operator.bind(args, kwargs)
        operands = tensors_in(list(arguments.values()))
        for tensor in operands:
            self._storage(tensor, constant=True)
        result = operator.function(*args, **kwargs)
        results = flatten_results(result)
        fresh = [t is not None and not t.is_meta and not self.knows(t) for t in results]
        made = [t for t, is_fresh in zip(results, fresh, strict=True) if is_fresh]
        written = [] if operator.changes_shape else written_by(operator, arguments)
        written = [tensor for tensor in written if not tensor.is_meta]
        if made and not operands and "dtype" in operator.names:
            arguments["dtype"] = made[0].dtype
        try:
            call, inputs = spell_call(operator, arguments)
        except Unspeakable:
            call, inputs = None, []

        if operator.is_empty or operator.kind == "view":
            for tensor in made:
                # Uninitialised memory would differ between ranks and runs.
                self._storage(
                    tensor.zero_() if operator.is_empty else tensor, not operator.is_empty
                )
        elif random or call is None or any(tensor.is_meta for tensor in inputs):
            self.freeze([*made, *written])
            return result, None
        elif made or written:
            views = tuple(map(self.view, inputs))
            outputs = tuple(
                self.view(tensor, constant=False) if is_fresh else -1
                for tensor, is_fresh in zip(results, fresh, strict=True)
            )
            self._emit(InstructionKind.CALL, _intern(self._calls, call), views, outputs, written)
        return result, call

    def freeze(self, tensors: Sequence[torch.Tensor]) -> None:
        """Makes the program hold what `tensors` hold now."""
        for tensor in tensors:
            if not self.knows(tensor):
                self._storage(tensor, constant=True)
                continue
            views = (self.view(tensor), self.view(tensor.clone()))
            self._emit(InstructionKind.CALL, _intern(self._calls, _COPY), views, (), [tensor])

    def communicate(
        self, collective: Collective, sends: list[torch.Tensor], receives: list[torch.Tensor]
    ) -> None:
        inputs, outputs = tuple(map(self.view, sends)), tuple(map(self.view, receives))
        number = _intern(self._collectives, collective)
        self._emit(InstructionKind.COLLECTIVE, number, inputs, outputs, receives)

    def probe(self, view: int) -> int:
        """Lets the oracles see the view as it is at this point."""
        self.instructions.append(Instruction(InstructionKind.PROBE, self._probes, (view,), ()))
        self._probes += 1
        return self._probes - 1

    def knows(self, tensor: torch.Tensor) -> bool:
        return tensor.untyped_storage()._cdata in self._storage_ids

    def view(self, tensor: torch.Tensor, constant: bool = True) -> int:
        """An unknown storage starts as it is now if `constant`, else as zeros."""
        view = View(
            self._storage(tensor, constant),
            dtype_code(tensor.dtype),
            tensor.storage_offset(),
            tuple(tensor.shape),
            tensor.stride(),
            tensor.is_conj(),
            tensor.is_neg(),
        )
        number = _intern(self._view_ids, view)
        if number == len(self.views):
            self.views.append(view)
        return number

    def _storage(self, tensor: torch.Tensor, constant: bool) -> int:
        if tensor.layout is not torch.strided or tensor.is_quantized:
            raise SimulationLimit(
                "the backend runs no sparse, nested or quantized tensors",
                "choose dense tensors for validation with `validate-args`",
            )
        if tensor.is_meta:
            return -1
        memory = tensor.untyped_storage()
        size = memory.nbytes()
        number = _intern(self._storage_ids, memory._cdata)
        if number == len(self.storages):
            self._addresses_in_use.append(StorageWeakRef(memory))
            data = _copy_of(memory) if constant else None
            self.storages.append(Storage(size, not tensor.is_cpu, data))
            self.allocated_bytes += size
        elif size > self.storages[number].bytes:
            self.storages[number] = self.storages[number]._replace(bytes=size)
        return number

    def _emit(
        self,
        kind: InstructionKind,
        number: int,
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
        written: Sequence[torch.Tensor],
    ) -> None:
        self.instructions.append(Instruction(kind, number, inputs, outputs))
        for tensor in written:
            self.written_at[self._storage(tensor, constant=True)] = len(self.instructions)


def flatten_results(result: Any) -> list[Any]:
    """Tensors, and `None` in the place of an undefined one, as the backend lists them."""
    if isinstance(result, list | tuple):
        return [tensor for item in result for tensor in flatten_results(item)]
    return [result] if result is None or isinstance(result, torch.Tensor) else []


def written_by(operator: Operator, arguments: dict[str, Any]) -> list[torch.Tensor]:
    return tensors_in([value for name, value in arguments.items() if name in operator.written])


def _copy_of(memory: torch.UntypedStorage) -> torch.Tensor:
    with torch._C._DisableTorchDispatch():
        data = torch.empty(0, dtype=torch.uint8, device=memory.device).set_(memory)
        return data.to(device="cpu", copy=True)


def _intern(table: dict[_Key, int], key: _Key) -> int:
    return table.setdefault(key, len(table))
