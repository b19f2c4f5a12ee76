"""The one place where ranks meet: it moves what they send, and keeps the run going.

It judges nothing. A send never blocks here, and ranks that wait for each other are sent on with
made-up values. The server finds hangs in the traces, under the stricter rules of the backend.
"""

from __future__ import annotations

import enum
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

from shardlens.cluster.calls import (
    ANY,
    Call,
    GroupName,
    Join,
    Message,
    Result,
    Settle,
    StoreAccess,
    Vote,
    Wait,
    compact,
)
from shardlens.cluster.key_values import KeyValues
from shardlens.cluster.meetings import Group, Meeting

_NO_REPLY = object()
# Ranks that poll this often while no call is made are waiting for each other.
_MOST_FAILED_POLLS = 64


class Stall(enum.IntEnum):
    """What is tried, in this order, once no rank can go on. That makes each run like the next."""

    NONE = 0
    CHOOSE_SENDER = 1
    FAIL_POLLS = 2
    GIVE_UP_ON_MODELS = 3
    GIVE_UP = 4


class Matcher:
    def __init__(self, ranks: Collection[int], world_size: int) -> None:
        """`ranks` are those that run."""
        self._running = set(ranks)
        self._world_size = world_size
        self._mirrors = 1 < len(ranks) < world_size
        self._alive = set(ranks)
        self._groups: dict[GroupName, Group] = {}
        self._models: dict[Sequence[int], Group] = {}
        self._joined: dict[tuple[int, int], Group] = {}
        self._started: dict[tuple[int, int], Meeting | Call] = {}
        """A `recv` from any member has no meeting until its sender is chosen."""
        self._group_of: dict[tuple[int, int], Group] = {}
        self._waiting: dict[int, Wait | Settle | StoreAccess | Vote] = {}
        self._settled: dict[int, list[Result]] = {}
        self._outcome: bool | None = None
        self._store = KeyValues()
        self._failed_polls = 0

    def take(self, rank: int, message: Message) -> None:
        if isinstance(message, Call):
            self._start(rank, message)
        elif isinstance(message, Join):
            self._joined[rank, message.number] = self._group(message.name)
        else:
            self._waiting[rank] = message

    def end(self, rank: int) -> None:
        """The rank will make no more calls."""
        self._alive.discard(rank)
        self._waiting.pop(rank, None)

    def replies(self) -> dict[int, Any]:
        """For the ranks that can go on. There is one at least if all that are alive wait."""
        replies: dict[int, Any] = {}
        for stall in Stall if len(self._waiting) == len(self._alive) else [Stall.NONE]:
            for rank in sorted(self._waiting):
                if (reply := self._reply(rank, stall)) is not _NO_REPLY:
                    replies[rank] = reply
                    if stall not in (Stall.NONE, Stall.FAIL_POLLS):
                        break
            if replies:
                self._failed_polls += stall == Stall.FAIL_POLLS
                break
        for rank in replies:
            del self._waiting[rank]
        return replies

    def _group(self, name: GroupName) -> Group:
        if name not in self._groups:
            group = self._groups[name] = Group(name, self._running)
            if self._mirrors and name.ranks[0] == 0:
                self._models.setdefault(name.ranks, group)
                group.keeps_meetings = len(name.ranks) < self._world_size
        return self._groups[name]

    def _start(self, rank: int, call: Call) -> None:
        self._failed_polls = 0
        group = self._joined[rank, call.group]
        is_open = call.kind == "recv" and call.peer == ANY
        started = call if is_open else group.add(group.running[rank], call)
        if call.kind != "send":
            self._started[rank, call.number], self._group_of[rank, call.number] = started, group

    def _reply(self, rank: int, stall: Stall) -> Any:
        request = self._waiting[rank]
        if isinstance(request, Vote):
            # Not before all ranks wait, if only for this one. Who votes later gets the same reply.
            if self._outcome is None and stall:
                self._outcome = any(
                    isinstance(v, Vote) and v.is_for for v in self._waiting.values()
                )
            return _NO_REPLY if self._outcome is None else self._outcome
        if isinstance(request, StoreAccess):
            is_due = stall == Stall.GIVE_UP or self._store.is_ready(request)
            return self._store.reply(request) if is_due else _NO_REPLY
        if isinstance(request, Settle):
            return self._settle(rank, request.numbers, stall)
        key = (rank, request.number)
        result = self._result(key, stall)
        if result is None:
            may_fail = request.may_fail and self._failed_polls < _MOST_FAILED_POLLS
            return None if may_fail and stall == Stall.FAIL_POLLS else _NO_REPLY
        del self._started[key], self._group_of[key]
        return result

    def _settle(self, rank: int, numbers: list[int], stall: Stall) -> Any:
        results = self._settled.setdefault(rank, [])
        while len(results) < len(numbers):
            key = (rank, numbers[len(results)])
            if (result := self._result(key, stall)) is None:
                return _NO_REPLY
            del self._started[key], self._group_of[key]
            results.append(result)
        changes: Counter[int] = Counter()
        for result in self._settled.pop(rank):
            changes |= Counter(result.file_changes)
        return Result([], derailed=any(each.derailed for each in results), file_changes=changes)

    def _result(self, key: tuple[int, int], stall: Stall) -> Result | None:
        group, meeting = self._group_of[key], self._started[key]
        position = group.running[key[0]]
        if isinstance(meeting, Call):
            sender = group.first_sender(position, meeting) if stall else None
            if sender is None and stall < Stall.GIVE_UP:
                return None
            if sender is None:
                others = [at for at in range(len(group.ranks)) if at != position]
                absent = (at for at in others if group.ranks[at] not in group.running)
                sender = next(absent, others[0] if others else position)
            meeting = group.add(position, meeting._replace(peer=sender))
        if stall < Stall.GIVE_UP and not self._alive.isdisjoint(group.awaited(position, meeting)):
            return None
        if self._mirrors and group.ranks[0] and group.needs_model(position, meeting):
            group.model = group.model or self._model_of(group)
            awaited = group.awaited_model(position, meeting) if group.model else 0
            if stall < Stall.GIVE_UP_ON_MODELS and awaited in self._alive:
                self._started[key] = meeting
                return None
        return group.result(position, meeting)

    def _model_of(self, group: Group) -> Group | None:
        return self._models.get(compact([rank - group.ranks[0] for rank in group.ranks]))
