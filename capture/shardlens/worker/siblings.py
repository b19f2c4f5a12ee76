"""Forks the other ranks of a run from the first, once it has imported what they all would."""

from __future__ import annotations

import contextlib
import os
import posix
import signal
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection

from shardlens import guard
from shardlens.request import Request
from shardlens.worker import processes
from shardlens.worker.channel import flush_output
from shardlens.worker.snapshots import await_run

# pyarrow starts it. It only gives memory back, and jemalloc does without it in a fork.
_DISPENSABLE_THREAD = b"jemalloc_bg_thd"

_exit = os._exit


class Siblings:
    """The first rank's end. The supervisor has a `WaitingFork` at the other end of each descriptor.

    `become` gets a fork's request, and its descriptors.
    """

    def __init__(
        self, rank: int, descriptors: Sequence[int], become: Callable[[Request, list[int]], None]
    ) -> None:
        self._connections = [Connection(descriptor) for descriptor in descriptors]
        self._rank = rank
        self._become = become
        self._pid: int | None = os.getpid()
        self._at_start = _open_to_forks()
        self._has_forked = False
        os.register_at_fork(before=lambda: setattr(self, "_has_forked", True))

    def fork(self, is_safe: bool) -> Request | None:
        if os.getpid() != self._pid:
            return None
        self._pid = None
        own = None
        if is_safe and self._can_be_copied():
            own = self._fork_each()
        else:
            self._refuse()
        if own is None:
            guard.settle_rank(self._rank)
        for connection in self._connections:
            if connection is not own:
                connection.close()
        if own is None:
            return None
        with own:
            request, descriptors = await_run(own)
        self._become(request, descriptors)
        guard.settle_rank(request.rank)
        return request

    def _can_be_copied(self) -> bool:
        """A fork loses threads and children, and shares what is open."""
        threads = [name for name in processes.thread_names() if name != _DISPENSABLE_THREAD]
        return (
            threading.current_thread() is threading.main_thread()
            and len(threads) == 1
            and not (self._has_forked or processes.children(os.getpid()))
            and signal.getsignal(signal.SIGCHLD) is signal.SIG_DFL
            and _open_to_forks() <= self._at_start
            and guard.can_change_rank()
        )

    def _refuse(self) -> None:
        """The supervisor then starts the others from the top."""
        for connection in self._connections:
            with contextlib.suppress(OSError):
                connection.send(None)

    def _fork_each(self) -> Connection | None:
        """In each fork, returns its connection. A helper orphans them for the supervisor."""
        flush_output()
        processes.adopt_orphans(False)
        if helper := os.fork():
            os.waitpid(helper, 0)
            processes.adopt_orphans()
            return None
        helper = os.getpid()
        with contextlib.suppress(OSError):
            for connection in self._connections:
                if not (pid := os.fork()):
                    while os.getppid() == helper:
                        time.sleep(0.002)
                    return connection
                os.setpgid(pid, pid)
                connection.send(pid)
        _exit(0)


def _open_to_forks() -> set[object]:
    """The files that are open, and the memory that is mapped as shared."""
    found: set[object] = set(processes.shared_mappings())
    for descriptor in map(int, posix.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # That of the listing itself.
            found.add((descriptor, os.fstat(descriptor).st_ino))
    return found
