"""Forks of a rank that wait, each to go on as a later run or as another rank.

A snapshot, which is kept for later runs, forks its successor when it is resumed, so that what
goes on is the supervisor's child.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import NoReturn

from shardlens.request import Record, Request
from shardlens.worker.channel import flush_output

_exit = os._exit


class WaitingFork:
    """The supervisor's end."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._pid: int | None = None
        self.is_announced = False
        """`find` has learned whether there is one."""

    def find(self) -> int | None:
        """Reads what has been announced, and returns the process that waits, if one does."""
        try:
            while self._connection.poll():
                self._pid, self.is_announced = self._connection.recv(), True
        except (EOFError, OSError):
            self._pid, self.is_announced = None, True
        return self._pid

    def accepts(self, request: Request, wait_for: Callable[[int], bool]) -> bool:
        """Whether there is one, and it can go on as this run.

        It is given up unless `wait_for` finds its descriptor readable.
        """
        if not self.find():
            return False
        with contextlib.suppress(EOFError, OSError):
            self._send(request, 0)
            if wait_for(self._connection.fileno()):
                return bool(self._connection.recv())
        self.close()
        return False

    def resume(self, request: Request, *descriptors: int) -> int:
        """Returns the process that goes on, which must have been there."""
        pid, self._pid = self._pid, None
        assert pid
        with contextlib.suppress(OSError):  # If it has died, the run ends as any that crashes.
            self._send(request, len(descriptors))
            for descriptor in descriptors:
                send_handle(self._connection, descriptor, pid)
        return pid

    def close(self) -> None:
        """The process then ends."""
        self._connection.close()

    def _send(self, request: Request, descriptors: int) -> None:
        self._connection.send_bytes(json.dumps([dataclasses.asdict(request), descriptors]).encode())


def await_run(
    connection: Connection, accepts: Callable[[Request], bool] = lambda _: True
) -> tuple[Request, list[int]]:
    """Answers a `WaitingFork` until that resumes this process, or ends the process."""
    try:
        while True:
            fields, descriptors = json.loads(connection.recv_bytes())
            if descriptors:
                return Request(**fields), [recv_handle(connection) for _ in range(descriptors)]
            connection.send(accepts(Request(**fields)))
    except (EOFError, OSError):
        _exit(0)


class Taker:
    """A rank's end. `become` gets a new request, and the descriptors for records and output."""

    def __init__(
        self,
        early_descriptor: int,
        descriptor: int,
        pipes: Sequence[int],
        become: Callable[[Request, list[int]], None],
        pack: Callable[[list[Record]], Callable[[], None]],
    ) -> None:
        self.pack = pack
        self._early = Connection(early_descriptor)
        self._connection = Connection(descriptor)
        self._pipes = pipes
        self._become = become

    def take(
        self, prepare: Callable[[], None], accepts: Callable[[Request], bool], early: bool = False
    ) -> Request | None:
        flush_output()
        connection = self._early if early else self._connection
        if _fork(connection):
            return None
        # Only the process that waits may hold a connection, or its death would go unnoticed.
        (self._connection if early else self._early).close()
        # The run ends only when all its pipes are closed.
        nowhere = os.open(os.devnull, os.O_WRONLY)
        for descriptor in self._pipes:
            os.dup2(nowhere, descriptor)
        os.close(nowhere)
        prepare()
        while True:
            request, (*descriptors, to_later_snapshot) = await_run(connection, accepts)
            if _fork(connection):
                self._connection = Connection(to_later_snapshot)
                self._become(request, descriptors)
                return request
            for descriptor in (*descriptors, to_later_snapshot):
                os.close(descriptor)

    def end(self) -> NoReturn:
        _exit(0)


def _fork(connection: Connection) -> bool:
    """Returns true in the parent. The child leaves its group, which is killed with the run."""
    if pid := os.fork():
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)
            connection.send(pid)
        connection.close()
    return bool(pid)
