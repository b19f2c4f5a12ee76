"""Snapshots: forks of a rank that wait, each to go on as a later run.

One that is resumed first forks its successor, so it stays the supervisor's child.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import sys
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn

from shardlens.request import Request

_exit = os._exit


class Snapshot:
    """The supervisor's end."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._pid: int | None = None

    @property
    def pid(self) -> int | None:
        """None while there is none that waits."""
        try:
            while self._connection.poll():
                self._pid = self._connection.recv()
        except (EOFError, OSError):
            self._pid = None
        return self._pid

    def resume(self, request: Request, records: int, printed: int) -> int:
        """Returns the process that goes on, which must have been there."""
        pid, self._pid = self._pid, None
        assert pid
        with contextlib.suppress(OSError):  # If it has died, the run ends as any that crashes.
            self._connection.send_bytes(json.dumps(dataclasses.asdict(request)).encode())
            for descriptor in (records, printed):
                send_handle(self._connection, descriptor, pid)
        return pid

    def close(self) -> None:
        """The process then ends."""
        self._connection.close()


class Taker:
    """A rank's end. `redirect` gets the new request, and the descriptor for its records."""

    def __init__(
        self, descriptor: int, pipes: Sequence[int], redirect: Callable[[Request, int], None]
    ) -> None:
        self._connection = Connection(descriptor)
        self._pipes = pipes
        self._redirect = redirect

    def take(self, prepare: Callable[[], None]) -> Request | None:
        sys.stdout.flush()
        if self._fork():
            return None
        # The run ends only when all its pipes are closed.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in self._pipes:
            os.dup2(nowhere, descriptor)
        prepare()
        while True:
            try:
                request = Request(**json.loads(self._connection.recv_bytes()))
                records, printed = recv_handle(self._connection), recv_handle(self._connection)
            except (EOFError, OSError):
                self.end()
            if self._fork():
                os.dup2(printed, 1)
                os.dup2(printed, 2)
                self._redirect(request, records)
                return request
            os.close(records)
            os.close(printed)

    def end(self) -> NoReturn:
        _exit(0)

    def _fork(self) -> bool:
        """Returns true in the parent. The child leaves its group, which is killed with the run."""
        if pid := os.fork():
            with contextlib.suppress(OSError):
                os.setpgid(pid, pid)
                self._connection.send(pid)
            self._connection.close()
        return bool(pid)
