"""The ranks that a job has the supervisor start, since only it learns which runs it needs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from shardlens.request import Request


class RequestedRanks:
    """The other end of `Supervisor` in `jobs/validate/ranks/processes.py`."""

    def __init__(
        self,
        descriptor: int,
        start: Callable[[list[Request]], None],
        end: Callable[[Request], dict[str, Any]],
    ) -> None:
        """`start` takes over each request's `matcher`."""
        self._connection = Connection(descriptor)
        self._start = start
        self._end = end

    def read(self, _: int) -> bytes | None:
        """Carries out one request. Returns b"" once the job has gone."""
        try:
            message = self._connection.recv()
            if isinstance(message, Request):
                self._connection.send(self._end(message))
            else:
                links = [recv_handle(self._connection) for _ in message]
                pairs = zip(message, links, strict=True)
                self._start([dataclasses.replace(each, matcher=link) for each, link in pairs])
        except (EOFError, ConnectionError):
            return b""
        return None

    def close(self) -> None:
        self._connection.close()
