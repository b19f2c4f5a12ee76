"""Has the supervisor start the ranks of a validation, and calls them."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import send_handle
from typing import Any

from shardlens.jobs.validate.errors import Limit
from shardlens.jobs.validate.ranks.channel import Channel
from shardlens.request import Request

Ending = dict[str, Any]
"""The fields of an `exit` message."""


class Supervisor:
    """The other end is `worker/requested_ranks.py`."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)

    def start(self, ranks: Sequence[tuple[Request, Connection]]) -> None:
        """Hands each connection over to a new rank. The first imports for the others."""
        self._connection.send([request for request, _ in ranks])
        for _, link in ranks:
            send_handle(self._connection, link.fileno(), os.getppid())
            link.close()

    def end(self, request: Request) -> Ending:
        """Kills the rank, and tells how it ended."""
        self._connection.send(request)
        ending: Ending = self._connection.recv()
        return ending


class Process:
    """The coordinator's end of a rank. One on another host ends when its channel is closed."""

    def __init__(self, name: str, channel: Channel, end: Callable[[], Ending] = dict) -> None:
        self.name = name
        self.channel = channel
        self._end = end

    def call(self, method: str, *arguments: Any) -> Any:
        self.send(method, arguments)
        return self.result()

    def send(self, *message: Any) -> None:
        try:
            self.channel.send(message)
        except OSError:
            raise self._death() from None

    def result(self) -> Any:
        """Raises what the process raised."""
        try:
            kind, result = self.channel.receive()
        except (EOFError, OSError):
            raise self._death() from None
        if kind == "raise":
            raise result
        return result

    def end(self) -> Ending:
        self.channel.connection.close()
        return self._end()

    def _death(self) -> Limit:
        signal = self.end().get("signal")
        way_out = "a kernel or an extension crashed; the script's own output may tell which"
        if signal == "SIGKILL":
            way_out = "if memory ran out, select a smaller model with `validate-args`"
        return Limit(f"the process of {self.name} died{f' of {signal}' if signal else ''}", way_out)


def call_all(calls: Sequence[tuple[Process, str, tuple[Any, ...]]]) -> list[Any]:
    """Runs the calls side by side. The first failure ends the wait for the others."""
    for process, method, arguments in calls:
        process.send(method, arguments)
    waiting = {process.channel.connection: index for index, (process, *_) in enumerate(calls)}
    results: list[Any] = [None] * len(calls)
    while waiting:
        for connection in wait(list(waiting)):
            index = waiting.pop(connection)  # type: ignore[call-overload]
            results[index] = calls[index][0].result()
    return results
