"""Lets the ranks run their script side by side, and answers their collectives."""

from __future__ import annotations

import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardlens.jobs.validate.backend import native
from shardlens.jobs.validate.backend.program import Collective, Party
from shardlens.jobs.validate.errors import first_line
from shardlens.jobs.validate.ranks import transfers
from shardlens.jobs.validate.ranks.channel import Channel
from shardlens.jobs.validate.ranks.processes import Process
from shardlens.jobs.validate.recording.observer import Observer
from shardlens.jobs.validate.recording.shards import local_of
from shardlens.patching.limit import SimulationLimit
from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder
from shardlens.tensors.operators import Operator


class Communication:
    """A rank's side. A receive takes place when it is waited for, so that a send can follow it."""

    def __init__(
        self, observer: Observer, recorder: Recorder, channel: Channel, serve: Callable[[], Any]
    ) -> None:
        self.is_alone = False
        self._observer, self._recorder = observer, recorder
        self._channel, self._serve = channel, serve
        self._posted: dict[int, transfers.Transfer] = {}
        observer.run_collective, observer.await_receives = self._run, self._await

    def install(self, patches: Patches) -> None:
        complete = self._complete

        class PostedReceive(dist.Work):
            op = -1

            def wait(self, timeout: Any = None) -> bool:
                complete(self.op)
                return True

            is_completed = wait

        def receive(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            work = PostedReceive()
            original(*args, **kwargs)
            work.op = max(self._posted, default=-1)
            return work

        patches.wrap("torch.distributed:ProcessGroup.recv", receive)

    def where(self) -> str:
        frame: Any = sys._getframe()
        while frame and not self._recorder.simulation.code.path_of(frame.f_code.co_filename):
            frame = frame.f_back
        name = frame and os.path.basename(frame.f_code.co_filename)
        return f"{name}:{frame.f_lineno}" if frame else "library code"

    def _run(self, operator: Operator, arguments: dict[str, Any]) -> Any:
        result = transfers.allocate_result(operator, arguments)
        for transfer in transfers.plan_transfers(operator, arguments, result):
            if transfer.collective.kind == "recv":
                self._posted[self._recorder.writer.ops] = transfer
            else:
                self._communicate(transfer)
        return transfers.result_of(operator, arguments) if result is None else result

    def _await(self, tensors: list[torch.Tensor]) -> None:
        for op, transfer in list(self._posted.items()):
            memory = transfer.receives[0].untyped_storage()._cdata
            if any(local_of(tensor).untyped_storage()._cdata == memory for tensor in tensors):
                self._complete(op)

    def _complete(self, last: int) -> None:
        if last not in self._posted:
            return
        route = self._posted[last].collective
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            for op in [op for op, each in self._posted.items() if each.collective == route]:
                if op <= last:
                    self._communicate(self._posted.pop(op))
        self._observer.transfers.arrive(last)

    def _communicate(self, transfer: transfers.Transfer) -> None:
        collective, sends, receives = transfer
        if len(collective.ranks) == 1:
            native.exchange(collective, [Party([sent.clone() for sent in sends], receives)])
            return
        if self.is_alone:
            if collective.kind == "barrier":
                return
            raise SimulationLimit(f"it communicates by itself ({collective.kind})")
        wanted = [(tuple(tensor.shape), tensor.dtype) for tensor in receives]
        self._channel.send(("transfer", (collective, sends, wanted)))
        for tensor, value in zip(receives, self._serve(), strict=True):
            tensor.data.copy_(value)


class _Mismatch(Exception):
    """The ranks would hang or crash in a collective."""


class _Waiting(NamedTuple):
    collective: Collective
    party: Party


class Rendezvous:
    """A further rank starts only while a core is idle, so a failure costs few processes."""

    def __init__(self, size: int, start: Callable[[int], Process]) -> None:
        self._size = size
        self._start = start
        self._processes: list[Process] = []
        self._running: set[int] = set()
        self._waiting: dict[int, _Waiting] = {}
        self._under_way: dict[Any, deque[Party]] = defaultdict(deque)
        self._captured: dict[int, Any] = {}

    def record(self) -> tuple[list[tuple[Process, Any]], str]:
        try:
            return self._record(), ""
        except _Mismatch as mismatch:
            return [], str(mismatch)

    def _record(self) -> list[tuple[Process, Any]]:
        while len(self._captured) < self._size:
            while len(self._processes) < self._size and len(self._running) < _usable_cores():
                self._running.add(len(self._processes))
                self._processes.append(self._start(len(self._processes)))
            if not self._running:
                raise self._deadlock()
            ranks = {self._processes[rank].channel.connection: rank for rank in self._running}
            for rank in [ranks[ready] for ready in wait(list(ranks))]:  # type: ignore[index]
                if self._hear(rank) and self._captured[rank]["failed"]:
                    return [(self._processes[rank], self._captured[rank])]
        return [(self._processes[rank], self._captured[rank]) for rank in range(self._size)]

    def _hear(self, rank: int) -> bool:
        """Returns whether the rank has ended."""
        kind, content = self._processes[rank].receive()
        self._running.remove(rank)
        if kind == "return":
            self._captured[rank] = content
            return True
        collective, sends, wanted = content
        receives = [torch.empty(shape, dtype=dtype) for shape, dtype in wanted]
        self._waiting[rank] = _Waiting(collective, Party(sends, receives))
        if collective.kind in ("send", "recv"):
            self._pass_message(rank, collective)
        elif all(self._collective_of(member) == collective for member in collective.ranks):
            self._exchange(collective, [self._waiting[r].party for r in collective.ranks], rank)
            for member in collective.ranks:
                self._release(member)
        return False

    def _pass_message(self, rank: int, message: Collective) -> None:
        sent, receiver = self._under_way[message.ranks, message.tag], message.ranks[1]
        if message.kind == "send":
            sent.append(self._waiting[rank].party)
            self._release(rank)
        if sent and self._collective_of(receiver) == message._replace(kind="recv"):
            self._exchange(message, [sent.popleft(), self._waiting[receiver].party], receiver)
            self._release(receiver)

    def _exchange(self, collective: Collective, parties: list[Party], rank: int) -> None:
        try:
            native.exchange(collective, parties)
        except (RuntimeError, IndexError) as error:
            text = f"in the {collective.kind} of {_spell(collective.ranks)}, {first_line(error)}"
            raise _Mismatch(text) from None

    def _release(self, rank: int) -> None:
        self._processes[rank].send("received", self._waiting.pop(rank).party.receives)
        self._running.add(rank)

    def _collective_of(self, rank: int) -> Collective | None:
        return self._waiting[rank].collective if rank in self._waiting else None

    def _deadlock(self) -> _Mismatch:
        rank = min(self._waiting)
        collective = self._waiting[rank].collective
        place = self._processes[rank].call("where")
        others = (r for r in collective.ranks if r != rank and self._collective_of(r) != collective)
        other = next(others, rank)
        state = "has ended"
        if theirs := self._collective_of(other):
            line = self._processes[other].call("where")
            state = f"is in the {_spell_kind(theirs)} of {_spell(theirs.ranks)} at {line}"
        text = (
            f"rank {rank} waits for ever in the {_spell_kind(collective)} of "
            f"{_spell(collective.ranks)} at {place}, while rank {other} {state}"
        )
        return _Mismatch(text)


def _usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _spell(ranks: tuple[int, ...]) -> str:
    return f"ranks {', '.join(map(str, ranks))}" if len(ranks) <= 8 else f"{len(ranks)} ranks"


def _spell_kind(collective: Collective) -> str:
    return f"{collective.kind} ({collective.reduce})" if collective.reduce else collective.kind
