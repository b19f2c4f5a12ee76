"""Describes a rank's collectives for the backend: which pieces it sends and receives, and when."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlens.cluster.backends import NCCL
from shardlens.cluster.calls import ANY
from shardlens.cluster.collectives import group_of
from shardlens.cluster.transfers import peer_of, plan_transfers
from shardlens.jobs.validate.backend.calls import dtype_code
from shardlens.jobs.validate.backend.lowering import Supplement, Transfer
from shardlens.jobs.validate.backend.program import Collective, View
from shardlens.patching.limit import SimulationLimit
from shardlens.record.recorder import Recorder
from shardlens.record.values import short_dtype
from shardlens.tensors.inference import infer
from shardlens.tensors.operators import Operator, tensors_in
from shardlens.tensors.shape_only import Layout


class Transfers:
    """A `recv` takes place when its message arrives, so that a `send` can follow its start."""

    def __init__(self, recorder: Recorder, supplement: Callable[[], Supplement]) -> None:
        self._recorder = recorder
        self._supplement = supplement
        self._posted: dict[int, Transfer] = {}

    def add(
        self, operator: Operator, call: dict[str, Any], arguments: dict[str, Any], result: Any
    ) -> None:
        """For the op that is about to be written, whose call has the record `call`."""
        assert operator.collective
        collective = self._collective(call["collective"], operator, arguments)
        returned = None if operator.collective.receives or collective.kind == "send" else result
        results = [tensor.untyped_storage()._cdata for tensor in tensors_in(returned)]
        transfers = [
            Transfer(
                collective, *([self._view(piece, results) for piece in side] for side in sides)
            )
            for sides in plan_transfers(operator, arguments, returned)
        ]
        if collective.kind == "recv":
            (self._posted[self._recorder.writer.ops],) = transfers
        else:
            self._supplement().transfers[self._recorder.writer.ops] = transfers

    def arrive(self, op: int) -> None:
        """Messages between two ranks keep their order, so earlier ones have arrived too."""
        if op not in self._posted:
            return
        route = self._posted[op].collective
        due = [at for at, each in self._posted.items() if at <= op and each.collective == route]
        arrived = self._supplement().transfers.setdefault(self._recorder.writer.ops - 1, [])
        arrived += [self._posted.pop(at) for at in due]

    def _collective(
        self, told: dict[str, Any], operator: Operator, arguments: dict[str, Any]
    ) -> Collective:
        kind, peers = told["kind"], self._recorder.simulation.peers
        if told["reduce"] == "premul_sum":
            raise SimulationLimit(
                "the factor of a pre-multiplied sum cannot be read from torch",
                "multiply the tensor, and reduce it with `ReduceOp.SUM`",
            )
        if kind not in ("send", "recv"):
            ranks = tuple(peers.name_of(group_of(arguments)).ranks)
            return Collective(kind, ranks, told["reduce"], peer_of(operator, arguments))
        if told["peer"] == ANY:
            raise SimulationLimit("a `recv` from any rank has no fixed outcome", "pass its `src`")
        ends = (peers.rank(), told["peer"]) if kind == "send" else (told["peer"], peers.rank())
        return Collective(kind, ends, tag=0 if told["backend"] == NCCL else told["tag"])

    def _view(self, piece: torch.Tensor, results: list[int]) -> View:
        memory = piece.untyped_storage()
        known = self._recorder.values.storage_of(memory)
        storage = known.id if known else ~results.index(memory._cdata)
        layout = (piece.storage_offset(), tuple(piece.shape), piece.stride())
        dtype = dtype_code(short_dtype(piece.dtype))
        return View(storage, dtype, *layout, piece.is_conj(), piece.is_neg())


def allocate_result(operator: Operator, args: Any, kwargs: Any) -> Any:
    """What a functional collective returns, as zeros on its operand's device."""
    operands = tensors_in([*args, *kwargs.values()])

    def build(plan: Any) -> Any:
        if not isinstance(plan, Layout):
            return type(plan)(map(build, plan))
        return operands[0].new_empty_strided(plan.shape, plan.strides, dtype=plan.dtype).zero_()

    return build(infer(operator, args, kwargs, operands))
