"""The job `validated_rank`: runs the script, and then does what the coordinator asks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from shardlens.cluster.link import RemoteLink
from shardlens.jobs.validate.backend import native
from shardlens.jobs.validate.errors import Incomparable, Limit, own_code, own_fault
from shardlens.jobs.validate.ranks import memory
from shardlens.jobs.validate.ranks.channel import Channel
from shardlens.jobs.validate.ranks.exporting_rank import ExportingRank
from shardlens.jobs.validate.ranks.rank import Rank, Role
from shardlens.jobs.validate.recording.given import Given
from shardlens.request import Request, Send, Siblings


def run(request: Request, _: Send, siblings: Siblings | None = None) -> None:
    """The matcher has the channel until the script ends, however it does."""
    assert request.matcher is not None
    channel = Channel(Connection(request.matcher))
    matcher = RemoteLink(channel.connection)
    request, role = dataclasses.replace(request, matcher=None), Role(**request.options["role"])
    ranks: list[Rank] = []

    def record() -> Any:
        try:
            if role.kind == "estimate":
                return memory.estimate(request)
            native.load(Path(role.library))
            kind = ExportingRank if role.kind == "exported" else Rank
            ranks.append(kind(request, role, matcher))
            if role.kind == "alone":
                ranks[0].take(Given(*channel.receive()))
            return ranks[0].record(siblings)
        finally:
            if siblings:  # They still wait if this rank has failed before its script.
                siblings.fork(is_safe=False)
            matcher.close()

    # These say that the coordinator has gone.
    with contextlib.suppress(EOFError, ConnectionError):
        _answer(channel, record)
        while ranks:
            _answer(channel, functools.partial(ranks[0].serve, *channel.receive()))


def _answer(channel: Channel, work: Callable[[], Any]) -> None:
    """Sends the result of `work`, or its failure."""
    try:
        try:
            result = work()
        finally:
            own_code.check()
        channel.send(("return", result))
    except (Limit, Incomparable) as error:
        channel.send(("raise", error))
    except Exception as error:
        channel.send(("raise", own_fault(error)))
