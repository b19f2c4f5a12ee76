"""Makes the backend's program of a trace's local ops."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch

from shardlens.jobs.validate.backend.calls import dtype_code, spell_call
from shardlens.jobs.validate.backend.program import (
    Call,
    Collective,
    Instruction,
    InstructionKind,
    Program,
    Storage,
    View,
)
from shardlens.request import Record

_Key = TypeVar("_Key", bound=Hashable)
_TENSORS = [{"tensor": 0}, {"tensor": 1}]
_COPY = {"name": "aten.copy_.default", "names": ["self", "src"], "args": _TENSORS, "kwargs": {}}
_MASK = {
    "name": "aten.masked_fill.Scalar",
    "names": ["self", "mask"],
    "args": _TENSORS,
    "kwargs": {"value": 0},
}


class Tables:
    """A trace's records, by their tags and ids."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._rows: dict[str, list[Record]] = defaultdict(list)

    def add(self, records: list[Record]) -> None:
        self.records += records
        for record in records:
            self._rows["op" if record[0] == "enter" else record[0]].append(record)

    def __getitem__(self, tag: str) -> list[Record]:
        return self._rows[tag]


class Transfer(NamedTuple):
    """One tensor of a collective, as views on the trace's storages. `~n` is that of result `n`."""

    collective: Collective
    sends: list[View]
    receives: list[View]


@dataclass
class Supplement:
    """What it takes, besides the trace, to run some of its ops again. Keys are the trace's ids."""

    first_op: int
    end_op: int = 0
    storages: dict[int, Storage] = field(default_factory=dict)
    """One that no repeatable op made holds its bytes."""
    lazy_values: dict[int, tuple[bool, bool]] = field(default_factory=dict)
    """Their conjugate and negative bits, if one is set."""
    repeatable: dict[int, list[int]] = field(default_factory=dict)
    """The ops that are run again, each with the positions of its results that are None."""
    overwritten: dict[int, list[tuple[int | View, torch.Tensor]]] = field(default_factory=dict)
    """What any other op, such as a random draw, left in the values or windows that it wrote."""
    transfers: dict[int, list[Transfer]] = field(default_factory=dict)
    """By the op after which they take place: a message arrives when it is waited for."""


class Probe(NamedTuple):
    """Shows a value when `before` ops have begun, with zeros where the value `mask` is true."""

    number: int
    before: int
    value: int
    mask: int = -1


def lower(rank: int, tables: Tables, supplement: Supplement, probes: list[Probe]) -> Program:
    """`rank` is the program's position among those that run together."""
    lowering = _Lowering(tables, supplement)
    due = sorted(probes, key=lambda probe: probe.before, reverse=True)
    for op in range(supplement.first_op, supplement.end_op + 1):
        while due and due[-1].before <= op:
            lowering.add_probe(due.pop())
        lowering.add_op(op)
    return lowering.program(rank)


class _Lowering:
    """A tensor is a window on a storage, so an op that only makes a view needs no instruction."""

    def __init__(self, tables: Tables, supplement: Supplement) -> None:
        self._tables = tables
        self._supplement = supplement
        self._storages: list[Storage] = []
        self._storage_ids: dict[int, int] = {}
        self._views: dict[View, int] = {}
        self._view_ids: dict[int, int] = {}
        self._calls: list[Call] = []
        self._call_ids: dict[Hashable, int] = {}
        self._collectives: dict[Collective, int] = {}
        self._instructions: list[Instruction] = []

    def program(self, rank: int) -> Program:
        views, collectives = list(self._views), list(self._collectives)
        return Program(rank, self._storages, views, self._calls, collectives, self._instructions)

    def add_op(self, op: int) -> None:
        supplement = self._supplement
        if op in supplement.repeatable:
            self._add_call(self._tables["op"][op], supplement.repeatable[op])
        for target, numbers in supplement.overwritten.get(op, ()):
            window = target if isinstance(target, View) else self._window(target)
            source = self._fresh(window, numbers.reshape(-1).view(torch.uint8))
            self._emit_call("copy", _COPY, (self._place(window), source), ())
        for collective, *sides in supplement.transfers.get(op, ()):
            sends, receives = (tuple(self._piece(op, view) for view in views) for views in sides)
            number = _intern(self._collectives, collective)
            self._instructions.append(
                Instruction(InstructionKind.COLLECTIVE, number, sends, receives)
            )

    def add_probe(self, probe: Probe) -> None:
        view = self._view(probe.value)
        if probe.mask >= 0:
            window, mask = self._window(probe.value), self._window(probe.mask)
            if len(mask.sizes) < len(window.sizes):
                mask = mask._replace(sizes=(*mask.sizes, 1), strides=(*mask.strides, 1))
            elif len(mask.sizes) > len(window.sizes):
                mask = mask._replace(sizes=window.sizes, strides=_dense_strides(window.sizes))
            operands, view = (view, self._place(mask)), self._fresh(window, None)
            self._emit_call("mask", _MASK, operands, (view,))
        self._instructions.append(Instruction(InstructionKind.PROBE, probe.number, (view,), ()))

    def _add_call(self, op: Record, nones: list[int]) -> None:
        _, call, _, _, inputs, results = op
        values, record = self._tables["value"], self._tables["call"][call][1]
        operands = {values[value][2]: position for position, value in enumerate(inputs)}
        views, writes = list(map(self._view, inputs)), set(record["writes"])
        storages = [values[value][2] for value in results]
        made = {each for each in storages if self._is_yet_to_be_made(each)}
        outputs = []
        for value, storage in zip(results, storages, strict=True):
            outputs.append(self._view(value) if storage in made else -1)
            # An `out` argument that the op resized comes back as another value.
            position = operands.get(storage, -1)
            if position in writes and inputs[position] not in results:
                views[position] = self._view(value)
        if not writes and not made:
            return
        for position in nones:
            outputs.insert(position, -1)
        dtype = None if inputs else self._type(results[0])["dtype"]
        self._emit_call((call, dtype), record, tuple(views), tuple(outputs), dtype)

    def _is_yet_to_be_made(self, storage: int) -> bool:
        known = self._supplement.storages.get(storage)
        return known is not None and known.data is None and storage not in self._storage_ids

    def _piece(self, op: int, piece: View) -> int:
        if piece.storage < 0:
            result = self._tables["op"][op][5][~piece.storage]
            piece = piece._replace(storage=self._tables["value"][result][2])
        return self._place(piece)

    def _emit_call(
        self,
        key: Hashable,
        record: dict[str, Any],
        inputs: tuple[int, ...],
        outputs: tuple[int, ...],
        dtype: str | None = None,
    ) -> None:
        number = _intern(self._call_ids, key)
        if number == len(self._calls):
            self._calls.append(spell_call(record, dtype))
        self._instructions.append(Instruction(InstructionKind.CALL, number, inputs, outputs))

    def _type(self, value: int) -> dict[str, Any]:
        described: dict[str, Any] = self._tables["type"][self._tables["value"][value][1]][1]
        return described

    def _window(self, value: int) -> View:
        """On the trace's storage."""
        _, _, storage, offset, *_ = self._tables["value"][value]
        kind = self._type(value)
        bits = self._supplement.lazy_values.get(value, (False, False))
        layout = (offset, tuple(kind["shape"]), tuple(kind["strides"]))
        return View(storage, dtype_code(kind["dtype"]), *layout, *bits)

    def _view(self, value: int) -> int:
        if value not in self._view_ids:
            self._view_ids[value] = self._place(self._window(value))
        return self._view_ids[value]

    def _place(self, window: View) -> int:
        if window.storage not in self._storage_ids:
            self._storage_ids[window.storage] = len(self._storages)
            self._storages.append(self._supplement.storages[window.storage])
        return _intern(self._views, window._replace(storage=self._storage_ids[window.storage]))

    def _fresh(self, like: View, data: torch.Tensor | None) -> int:
        """A contiguous tensor that the trace does not have."""
        self._storages.append(Storage(self._supplement.storages[like.storage].accelerated, data))
        layout = (0, like.sizes, _dense_strides(like.sizes), False, False)
        return _intern(self._views, View(len(self._storages) - 1, like.dtype, *layout))


def _dense_strides(sizes: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(torch.Size(sizes[dim + 1 :]).numel() for dim in range(len(sizes)))


def _intern(table: dict[_Key, int], key: _Key) -> int:
    return table.setdefault(key, len(table))
