"""Pairs the calls of one group's members, and mirrors the members that are not running."""

from __future__ import annotations

import contextlib
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field

from shardlens.cluster.calls import ANY, Call, GroupName, Result
from shardlens.cluster.results import Pieces, combine, sources_of

_FROM_ONE = ("recv", "broadcast", "scatter")


@dataclass
class Meeting:
    """The nth collective on a channel, or the nth message from one member to another."""

    key: tuple[Hashable, ...]
    unanswered: int
    calls: dict[int, Call] = field(default_factory=dict)
    """By position in the group."""


class Group:
    """The calls of each member are numbered, and equal numbers meet.

    A member that is not running sends what the last running member sends. Only a root or the
    sender of a message has no such like. It sends what the same position did in `model`: the group
    that starts at rank 0 and is laid out alike.
    """

    def __init__(self, name: GroupName, running: Collection[int]) -> None:
        self.ranks = name.ranks
        self.running = dict(sorted(_positions(name.ranks, running), key=lambda each: each[1]))
        """Their positions."""
        self.model: Group | None = None
        self.keeps_meetings = False
        """It may be another group's model."""
        self._last = max(self.running.values())
        self._counts: Counter[Hashable] = Counter()
        self._meetings: dict[Hashable, Meeting] = {}
        self._last_sent: dict[Hashable, dict[int, Call]] = defaultdict(dict)

    def add(self, position: int, call: Call) -> Meeting:
        """`call` names its peer, if it is a message."""
        route: tuple[Hashable, ...] = (call.channel,)
        members = len(self.running)
        if call.kind in ("send", "recv"):
            ends = (position, call.peer) if call.kind == "send" else (call.peer, position)
            route, members = (call.channel, *ends, call.tag), 1
        self._counts[position, route] += 1
        key = (*route, self._counts[position, route])
        meeting = self._meetings.setdefault(key, Meeting(key, members))
        meeting.calls[position] = call
        if call.kind == "send" and len(self.running) < len(self.ranks):
            self._last_sent[position][_size_of(call)] = call
        return meeting

    def first_sender(self, position: int, call: Call) -> int | None:
        """For a `recv` from any member: one whose message no other `recv` has taken."""
        for sender in self.running.values():
            route = (call.channel, sender, position, call.tag)
            if self._counts[sender, route] > self._counts[position, route]:
                return sender
        return None

    def awaited(self, position: int, meeting: Meeting) -> list[int]:
        """The running members whose calls the result needs, and which have not made them."""
        sources = self._sources(position, meeting.calls[position])
        members = self.running.items()
        return [rank for rank, at in members if at in sources and at not in meeting.calls]

    def needs_model(self, position: int, meeting: Meeting) -> bool:
        own = meeting.calls[position]
        return bool(own.parts) and self._absent_root(own) is not None

    def awaited_model(self, position: int, meeting: Meeting) -> int | None:
        """The running rank that is to stand for an absent root, and has not made its call."""
        source = self._absent_root(meeting.calls[position])
        if source is None or not self.model or self.model.call_at(meeting.key, source):
            return None
        return self.model.ranks[source] if self.model.ranks[source] in self.model.running else None

    def call_at(self, key: Hashable, position: int) -> Call | None:
        return self._meetings[key].calls.get(position) if key in self._meetings else None

    def result(self, position: int, meeting: Meeting) -> Result:
        """From the calls that have been made, whichever those are."""
        own = meeting.calls[position]
        meeting.unanswered -= 1
        is_kept = self.keeps_meetings and own.kind in _FROM_ONE
        if not meeting.unanswered and not is_kept:
            del self._meetings[meeting.key]
        sources = self._sources(position, own)
        calls = {at: call for at, call in meeting.calls.items() if at in sources}
        agreeing = {at: call for at, call in calls.items() if _agree(own, call)}
        derailed = len(agreeing) < len(calls) or bool(self.awaited(position, meeting))
        changes: Counter[int] = Counter()
        for call in calls.values():
            changes |= Counter(call.file_changes)
        if not any(part.wanted for part in own.parts or ()):
            return Result([None] * len(own.parts or ()), False, own.peer, (), derailed, changes)
        like = self._like(position, meeting)
        senders = [agreeing.get(at) or like for at in sources]
        # In an all-to-all an absent member sends back what it gets, so counts and data agree.
        slots = [position] * len(sources)
        if own.kind == "all_to_all":
            senders = [agreeing.get(at, own) for at in sources]
            slots = [position if at in agreeing else at for at in sources]
        received: list[Pieces | None] = []
        for index, part in enumerate(own.parts or ()):
            pieces = combine(own, index, senders, slots)
            if pieces is not None and part.wanted not in (ANY, sum(map(len, pieces))):
                pieces, derailed = None, derailed or len(agreeing) == len(sources)
            received.append(pieces)
        absent = tuple(at for at in sources if self.ranks[at] not in self.running)
        made_up = any(call.made_up for call in agreeing.values()) or None in received
        made_up = made_up or derailed or bool(absent)
        return Result(received, made_up, own.peer, absent, derailed, changes)

    def _sources(self, position: int, call: Call) -> Sequence[int]:
        return (call.peer,) if call.kind == "recv" else sources_of(call, position, len(self.ranks))

    def _absent_root(self, call: Call) -> int | None:
        is_absent = call.kind in _FROM_ONE and self.ranks[call.peer] not in self.running
        return call.peer if is_absent else None

    def _like(self, position: int, meeting: Meeting) -> Call | None:
        """The call that stands for those which were not made."""
        own = meeting.calls[position]
        if own.kind not in _FROM_ONE:
            last = meeting.calls.get(self._last)
            return last if last and _agree(own, last) else own
        root = self._absent_root(own)
        like = self.model.call_at(meeting.key, root) if self.model and root is not None else None
        if like is None and own.kind == "recv" and _size_of(own) != ANY:
            like = self._last_sent[position].get(_size_of(own))
        return like if like and _agree(own, like) else None


def _positions(ranks: Sequence[int], running: Collection[int]) -> Iterator[tuple[int, int]]:
    for rank in running:
        with contextlib.suppress(ValueError):
            yield rank, ranks.index(rank)


def _size_of(message: Call) -> int:
    """In bytes; `ANY` for a pickle, or for a tensor without numbers."""
    if not message.parts or message.parts[0].dtype is None:
        return ANY
    return message.parts[0].wanted or sum(map(len, message.parts[0].pieces or ()))


def _agree(own: Call, other: Call) -> bool:
    is_same = (own.kind, own.reduce, own.peer) == (other.kind, other.reduce, other.peer)
    if not is_same and (own.kind, other.kind) != ("recv", "send"):
        return False
    if own.parts is None or other.parts is None:
        return True
    return [part.dtype for part in own.parts] == [part.dtype for part in other.parts]
