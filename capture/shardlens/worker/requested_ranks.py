"""The ranks that a job has the supervisor start, since only it learns which runs it needs."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from shardlens.request import Request
from shardlens.worker.rank_process import RankProcess


class RequestedRanks:
    """The other end of `Supervisor` in `jobs/validate/ranks/processes.py`."""

    def __init__(self, descriptor: int, start: Callable[[Request], RankProcess]) -> None:
        self._connection = Connection(descriptor)
        self._start = start
        self._ranks: list[RankProcess] = []

    def read(self, _: int) -> bytes | None:
        """Carries out one request. Returns b"" once the job has gone."""
        try:
            message = self._connection.recv()
            if isinstance(message, Request):
                link = recv_handle(self._connection)
                self._ranks.append(self._start(dataclasses.replace(message, matcher=link)))
                os.close(link)
            else:
                self._connection.send(self._ranks[message].end())
        except (EOFError, ConnectionError):
            return b""
        return None

    def close(self) -> None:
        self._connection.close()
