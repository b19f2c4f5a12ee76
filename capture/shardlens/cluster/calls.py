"""What a rank tells the matcher, and what it gets back."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

ANY = -1
"""As a peer: no root, or any sender. As a size: any."""
_MANY_RANKS = 2048


class GroupName(NamedTuple):
    """The same on all members of a process group."""

    ranks: Sequence[int]
    """As `compact` gives them."""
    key: str


def compact(ranks: Sequence[int]) -> Sequence[int]:
    """A range for many evenly spaced ranks, which is hashed and sent at no cost. Else a tuple."""
    if len(ranks) >= _MANY_RANKS and ranks[1] > ranks[0]:
        even = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0])
        if len(even) == len(ranks) and all(map(operator.eq, even, ranks)):
            return even
    return tuple(ranks)


class Part(NamedTuple):
    """One rank's side of one tensor, or of one Python object, in a collective."""

    dtype: torch.dtype | None
    """None for a pickle."""
    pieces: list[bytes] | None
    """What it sends: one piece, or one for each member. None if the numbers are not known."""
    wanted: int
    """The bytes that it receives."""


class Call(NamedTuple):
    """Starts a collective or a message, and has no reply."""

    number: int
    """Among the rank's calls."""
    group: int
    """As `Join` numbered it."""
    channel: str
    """The backend, or another use of the group whose calls have an order of their own."""
    kind: str
    reduce: str = ""
    peer: int = ANY
    """A position in the group."""
    tag: int = 0
    parts: list[Part] | None = None
    """None if the rank has no numbers to send and needs none."""
    made_up: bool = False
    file_changes: dict[int, int] | None = None
    """For each rank, how many of its changes to files this one knows of."""


class Join(NamedTuple):
    """Gives a group its number on this rank, and has no reply."""

    number: int
    name: GroupName


class Wait(NamedTuple):
    """Its reply is the call's `Result`."""

    number: int
    may_fail: bool = False
    """The script does not wait here. If only that holds the run up, the reply is None."""


class Settle(NamedTuple):
    """Waits for calls that bring no numbers. Its reply is one `Result` for them all."""

    numbers: list[int]


class StoreAccess(NamedTuple):
    """Its reply is what the method of `KeyValues` returns, and its `file_changes`."""

    method: str
    arguments: tuple[Any, ...]
    file_changes: dict[int, int]


class Vote(NamedTuple):
    """The one choice that all ranks must make alike. Its reply is whether any of them is for it."""

    is_for: bool


Message = Join | Call | Wait | Settle | StoreAccess | Vote


class Result(NamedTuple):
    received: list[list[bytes] | None]
    """For each part, one piece or one from each member. None if there are no numbers."""
    made_up: bool = False
    source: int = ANY
    """The position of a message's sender."""
    absent: tuple[int, ...] = ()
    """The positions of the members whose parts it needed, and which are not running."""
    derailed: bool = False
    """Real ranks would not get past this call, so nothing that follows on this rank is true."""
    file_changes: dict[int, int] | None = None
    """The most that a member knew of, among those whose calls it needed."""
