"""Carries a rank's messages to the matcher, in its own process or in another."""

from __future__ import annotations

import selectors
import threading
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, Protocol

import torch

from shardlens import guard
from shardlens.cluster.calls import Message
from shardlens.cluster.matcher import Matcher
from shardlens.patching.limit import SimulationLimit


class Link(Protocol):
    def tell(self, message: Message) -> None: ...

    def ask(self, message: Message) -> Any:
        """Waits for the reply."""

    def close(self) -> None:
        """The script has ended, so the others need not wait for this rank."""


class LoneLink:
    """For a rank that runs alone. All other ranks mirror it."""

    def __init__(self, rank: int, world_size: int) -> None:
        self._rank = rank
        self._matcher = Matcher([rank], world_size)

    def tell(self, message: Message) -> None:
        self._matcher.take(self._rank, message)

    def ask(self, message: Message) -> Any:
        self.tell(message)
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            return self._matcher.replies()[self._rank]

    def close(self) -> None:
        pass


class RemoteLink:
    """The other end of the connection is given to `serve`."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._lock = threading.RLock()

    def tell(self, message: Message) -> None:
        guard.diverge()
        with self._lock:
            try:
                self._connection.send(message)
            except OSError as error:
                raise _lost() from error

    def ask(self, message: Message) -> Any:
        with self._lock:
            self.tell(message)
            try:
                return self._connection.recv()
            except (EOFError, OSError) as error:
                raise _lost() from error

    def close(self) -> None:
        """The connection stays open, for whatever else its owner uses it."""
        self.tell(None)  # type: ignore[arg-type]


def serve(connections: Mapping[int, Connection], world_size: int) -> None:
    """Matches the calls of the ranks at these connections, until each has closed or died."""
    matcher = Matcher(connections, world_size)
    selector = selectors.PollSelector()
    for rank, connection in connections.items():
        selector.register(connection, selectors.EVENT_READ, rank)
    while selector.get_map():
        for key, _ in selector.select():
            try:
                message = connections[key.data].recv()
            except (EOFError, OSError):
                message = None
            if message is None:
                selector.unregister(key.fd)
                matcher.end(key.data)
            else:
                matcher.take(key.data, message)
        for rank, reply in matcher.replies().items():
            try:
                connections[rank].send(reply)
            except OSError:
                continue  # Its end is read next.


def _lost() -> SimulationLimit:
    return SimulationLimit(
        "shardlens lost the process in which the ranks meet",
        "if the machine did not run out of memory, this is a fault of shardlens; please report it",
    )
