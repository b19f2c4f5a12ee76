"""A rank's view of the other ranks: it starts calls, waits for them, and knows what was made up."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch.distributed as dist

from shardlens import guard
from shardlens.cluster.calls import (
    ANY,
    Call,
    GroupName,
    Join,
    Part,
    Result,
    Settle,
    StoreAccess,
    Vote,
    Wait,
    compact,
)
from shardlens.cluster.link import Link

# A run that failed for want of a group's members is repeated with them, if they are no more.
_MOST_STAGES = 64
_MOST_MIRRORED = 32


class Peers:
    def __init__(self, rank: Callable[[], int], running: Collection[int], link: Link) -> None:
        self.rank = rank
        self.running = running
        """The ranks that run, this one among them."""
        self.guessed_objects = False
        """The script got a copy of some other object in place of a rank's own."""
        self.missing = ""
        """The first function that had nothing to hand to the script."""
        self._is_derailed = False
        self._deferred: list[int] = []
        self._absent_senders: set[int] = set()
        self._mirrored: set[int] = set()
        self._link = link
        self._numbers = itertools.count()
        self._names: dict[Any, GroupName] = {}
        self._groups: dict[GroupName, int] = {}
        self._joined: dict[Any, int] = {}
        self._alike: Counter[Sequence[int]] = Counter()
        self._started: dict[int, tuple[GroupName, bool]] = {}

    @property
    def is_derailed(self) -> bool:
        """Real ranks would have hung or crashed by now."""
        self._settle()
        return self._is_derailed

    def name_group(self, group: dist.ProcessGroup, is_counted: bool) -> None:
        """Real ranks find a counted group by how many each has made, and hang if that differs."""
        ranks = compact(dist.get_process_group_ranks(group))
        self._alike[ranks] += not is_counted
        key = f"group {group.group_name}" if is_counted else f"alike {self._alike[ranks]}"
        self._names[group] = GroupName(ranks, key)

    def name_of(self, group: dist.ProcessGroup) -> GroupName:
        if group not in self._names:
            self.name_group(group, is_counted=False)
        return self._names[group]

    def ranks_of_groups(self) -> set[Sequence[int]]:
        return {name.ranks for name in self._names.values()}

    def start(
        self,
        group: dist.ProcessGroup,
        channel: str,
        kind: str,
        reduce: str = "",
        peer: int = ANY,
        tag: int = 0,
        parts: list[Part] | None = None,
        made_up: bool = False,
    ) -> int:
        """Returns the call's number, for `result`. A send has no result."""
        number, made_up = next(self._numbers), made_up or (parts is not None and self.is_derailed)
        call = Call(
            number, self._number_of(group), channel, kind, reduce, peer, tag, parts, made_up
        )
        self._link.tell(call._replace(file_changes=guard.known_changes()))
        if kind != "send":
            self._started[number] = self.name_of(group), made_up
        return number

    def result(self, number: int, may_fail: bool = False) -> Result | None:
        """Waits for it. With `may_fail`, returns None rather than hold the run up."""
        result: Result | None = self._ask(Wait(number, may_fail))
        if result is None:
            return None
        name, was_made_up = self._started.pop(number)
        if result.absent and result.source != ANY:
            # A stage of a pipeline needs the next, which needs the one after it.
            whole = len(name.ranks) <= _MOST_STAGES
            self._absent_senders.update(name.ranks if whole else [name.ranks[result.source]])
        elif result.absent and len(name.ranks) <= _MOST_MIRRORED and not was_made_up:
            self._mirrored.update(name.ranks)
        guard.learn_changes(result.file_changes or {})
        self._is_derailed |= result.derailed
        return result._replace(made_up=True) if self._is_derailed else result

    def defer(self, number: int) -> None:
        """In place of `result`, for a call that brings no numbers: waits with the next question."""
        del self._started[number]
        self._deferred.append(number)

    def meet(self, group: dist.ProcessGroup, channel: str, kind: str, **fields: Any) -> Result:
        """Starts a call, and waits for it."""
        number = self.start(group, channel, kind, **fields)
        return (self.result(number) if kind != "send" else None) or Result([])

    def access_store(self, method: str, *arguments: Any) -> Any:
        value, changes = self._ask(StoreAccess(method, arguments, guard.known_changes()))
        guard.learn_changes(changes)
        return value

    def vote(self, is_for: bool) -> bool:
        return bool(self._ask(Vote(is_for)))

    def lacking(self) -> list[int]:
        """Ranks that do not run, and whose true values would have replaced made-up ones."""
        ranks = self._absent_senders if self.missing else self._absent_senders | self._mirrored
        return sorted(ranks.difference(self.running))

    def note_missing(self, function: str) -> None:
        self.missing = self.missing or function

    def reconnect(self, link: Link) -> None:
        """Calls that were started on the old link can no longer be waited for."""
        self._link = link
        self._deferred.clear()
        self._groups.clear()
        self._joined.clear()

    def close(self) -> None:
        self._link.close()
        self._deferred.clear()

    def _ask(self, question: Wait | StoreAccess | Vote) -> Any:
        self._settle()
        return self._link.ask(question)

    def _settle(self) -> None:
        if self._deferred:
            numbers, self._deferred = self._deferred, []
            result: Result = self._link.ask(Settle(numbers))
            guard.learn_changes(result.file_changes or {})
            self._is_derailed |= result.derailed

    def _number_of(self, group: dist.ProcessGroup) -> int:
        if group not in self._joined:
            name = self.name_of(group)
            if name not in self._groups:
                self._groups[name] = len(self._groups)
                self._link.tell(Join(self._groups[name], name))
            self._joined[group] = self._groups[name]
        return self._joined[group]
