"""Lets the ranks run their script side by side, and answers their collectives."""

from __future__ import annotations

import os
from collections import defaultdict, deque
from collections.abc import Callable
from multiprocessing.connection import wait
from typing import Any, NamedTuple

import torch

from shardlens.jobs.validate import native
from shardlens.jobs.validate.errors import first_line
from shardlens.jobs.validate.outline import Outline, Place
from shardlens.jobs.validate.processes import Process
from shardlens.jobs.validate.program import Collective, Party, Program


class Captured(NamedTuple):
    process: Process
    outline: Outline
    program: Program


class Mismatch(Exception):
    """The ranks would hang or crash in a collective."""

    def __init__(self, message: str, place: Place, texts: dict[str, str]) -> None:
        super().__init__(message)
        self.place = place
        self.texts = texts


class RankFailed(Exception):
    """The script raised, or met a limit; the outline's `facts` tell."""

    def __init__(self, outline: Outline) -> None:
        super().__init__(outline.facts[0]["message"])
        self.outline = outline

    def clause(self) -> str:
        fact = self.outline.facts[0]
        message = fact["message"].partition("\n")[0]
        return f"it raises {fact['type']}: {message}" if "type" in fact else message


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
        self._captured: dict[int, Captured] = {}

    def capture(self, on_rank_done: Callable[[int], None] = lambda _: None) -> list[Captured]:
        while len(self._captured) < self._size:
            while len(self._processes) < self._size and len(self._running) < _usable_cores():
                self._running.add(len(self._processes))
                self._processes.append(self._start(len(self._processes)))
            if not self._running:
                raise self._deadlock()
            ranks = {self._processes[rank].channel.connection: rank for rank in self._running}
            for rank in [ranks[ready] for ready in wait(list(ranks))]:  # type: ignore[index]
                if self._hear(rank):
                    on_rank_done(len(self._captured))
        return [self._captured[rank] for rank in range(self._size)]

    def _hear(self, rank: int) -> bool:
        """Returns whether the rank has ended."""
        kind, content = self._processes[rank].receive()
        self._running.remove(rank)
        if kind == "return":
            if content[0].facts:
                raise RankFailed(content[0])
            self._captured[rank] = Captured(self._processes[rank], *content)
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
            raise Mismatch(text, *self._processes[rank].call("where")) from None

    def _release(self, rank: int) -> None:
        self._processes[rank].send("received", self._waiting.pop(rank).party.receives)
        self._running.add(rank)

    def _collective_of(self, rank: int) -> Collective | None:
        return self._waiting[rank].collective if rank in self._waiting else None

    def _deadlock(self) -> Mismatch:
        rank = min(self._waiting)
        collective = self._waiting[rank].collective
        place, texts = self._processes[rank].call("where")
        others = (r for r in collective.ranks if r != rank and self._collective_of(r) != collective)
        other = next(others, rank)
        state = "has ended"
        if theirs := self._collective_of(other):
            line = self._processes[other].call("where")[0].line()
            state = f"is in the {_spell_kind(theirs)} of {_spell(theirs.ranks)} at {line}"
        text = (
            f"rank {rank} waits for ever in the {_spell_kind(collective)} of "
            f"{_spell(collective.ranks)} at {place.line()}, while rank {other} {state}"
        )
        return Mismatch(text, place, texts)


def _usable_cores() -> int:
    affinity = getattr(os, "sched_getaffinity", None)
    return len(affinity(0)) if affinity else os.cpu_count() or 1


def _spell(ranks: tuple[int, ...]) -> str:
    return f"ranks {', '.join(map(str, ranks))}" if len(ranks) <= 8 else f"{len(ranks)} ranks"


def _spell_kind(collective: Collective) -> str:
    return f"{collective.kind} ({collective.reduce})" if collective.reduce else collective.kind
