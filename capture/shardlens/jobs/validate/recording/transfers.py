"""Describes a rank's collectives for the backend: which pieces it sends and receives, and when."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlens.jobs.validate.backend.calls import dtype_code
from shardlens.jobs.validate.backend.lowering import Supplement, Transfer
from shardlens.jobs.validate.backend.program import View
from shardlens.jobs.validate.ranks.transfers import plan_transfers
from shardlens.record.recorder import Recorder
from shardlens.record.values import short_dtype
from shardlens.tensors.operators import Operator, tensors_in


class Transfers:
    """A `recv` takes place when its message arrives, so that a `send` can follow its start."""

    def __init__(self, recorder: Recorder, supplement: Callable[[], Supplement]) -> None:
        self._recorder = recorder
        self._supplement = supplement
        self._posted: dict[int, Transfer] = {}

    def add(self, operator: Operator, arguments: dict[str, Any], result: Any) -> None:
        """For the op that is about to be written. A barrier moves no numbers."""
        assert operator.collective
        kind, op = operator.collective.kind, self._recorder.writer.ops
        if kind == "barrier":
            return
        returned = None if operator.collective.receives or kind == "send" else result
        results = [tensor.untyped_storage()._cdata for tensor in tensors_in(returned)]
        transfers = [
            Transfer(collective, *([self._view(t, results) for t in side] for side in sides))
            for collective, *sides in plan_transfers(operator, arguments, returned)
        ]
        if kind == "recv":
            (self._posted[op],) = transfers
        else:
            self._supplement().transfers[op] = transfers

    def arrive(self, op: int) -> None:
        """Messages between two ranks keep their order, so earlier ones have arrived too."""
        if op not in self._posted:
            return
        route = self._posted[op].collective
        due = [at for at, each in self._posted.items() if at <= op and each.collective == route]
        arrived = self._supplement().transfers.setdefault(self._recorder.writer.ops - 1, [])
        arrived += [self._posted.pop(at) for at in due]

    def end(self) -> None:
        """A sender waits until its message is taken."""
        for op in list(self._posted):
            self.arrive(op)

    def _view(self, piece: torch.Tensor, results: list[int]) -> View:
        memory = piece.untyped_storage()
        known = self._recorder.values.storage_of(memory)
        storage = known.id if known else ~results.index(memory._cdata)
        layout = (piece.storage_offset(), tuple(piece.shape), piece.stride())
        dtype = dtype_code(short_dtype(piece.dtype))
        return View(storage, dtype, *layout, piece.is_conj(), piece.is_neg())
