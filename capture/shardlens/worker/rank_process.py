"""One rank of a run as the supervisor sees it: a child, its two pipes and its deadline."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable
from typing import Any

from shardlens.request import Request
from shardlens.worker import child, processes
from shardlens.worker.channel import Lines, send_message, write_all

Start = Callable[[int, int, int], int]
"""Gets a child's ends for records, output and questions, and returns its id."""

OUTPUT_LIMIT = 32 << 10  # Bytes kept from the start of the output, and as many from its end.
_GRACE_SECONDS = 3.0  # For a run that has timed out to say where it stands.
_STACK_DUMP_SECONDS = 0.05


class RankProcess:
    def __init__(
        self,
        request: Request,
        folder: str,
        replies: int | None,
        seconds: float,
        output: Output,
        start: Start,
    ) -> None:
        """Without `replies`, nothing of it is passed on."""
        self.reports = replies is not None
        self.has_ended = False
        self._request = request
        self._stack_file = child.stack_file(folder, request)
        self._replies = replies
        self._lines = Lines()
        self._output = output
        self._cause: str | None = None
        self._memory_limit = 0
        self._status = 0
        self._seconds = seconds
        self._signals: list[tuple[float, signal.Signals]] = []
        """What is sent to the child, and when, if it has not ended by then."""
        self.restart_clock()

        self._records, records = os.pipe()
        self._printed, printed = os.pipe()
        self.descriptors = (self._records, self._printed)
        questions, self._questions = os.pipe()
        self.pid = start(records, printed, questions)
        with contextlib.suppress(OSError):  # The child does the same; either may be first.
            os.setpgid(self.pid, self.pid)
        for descriptor in (records, printed, questions):
            os.close(descriptor)
        for descriptor in self.descriptors:
            os.set_blocking(descriptor, False)

    def restart_clock(self) -> None:
        """Unless it is being stopped already."""
        if not self._cause:
            end = time.monotonic() + self._seconds
            self._signals = [
                (end, signal.SIGALRM),
                (end + _GRACE_SECONDS, child.DUMP_STACK),
                (end + _GRACE_SECONDS + _STACK_DUMP_SECONDS, signal.SIGKILL),
            ]

    def read(self, descriptor: int) -> bytes | None:
        """Handles and returns what one of `descriptors` holds: None for now, or b"" for good."""
        try:
            data = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return None
        if descriptor == self._printed:
            self._output.add(data)
        elif self._replies is not None and self._cause != "cancelled":
            write_all(self._replies, self._lines.add(data))
        return data

    def ask(self, question: dict[str, Any]) -> None:
        """The job is waiting for it, unless it has ended."""
        with contextlib.suppress(BrokenPipeError):
            send_message(self._questions, "ask", **question)

    def cancel(self) -> None:
        self._cause = "cancelled"
        if not self.has_ended:
            processes.kill(-self.pid)
            processes.kill(self.pid)

    def end(self) -> dict[str, Any]:
        """Kills the child if it still runs, and says how it ended."""
        if not self.has_ended:
            processes.kill(self.pid)
            self.watch(wait=True)
        return self._ending()

    def stop_for_memory(self, limit: int) -> None:
        if not self._cause:
            self._cause, self._memory_limit = "memory", limit
            processes.kill(self.pid, child.DUMP_STACK)
            self._signals = [(time.monotonic() + _STACK_DUMP_SECONDS, signal.SIGKILL)]

    def watch(self, wait: bool = False) -> None:
        """Notes the child's end, or sends it the signal that is due."""
        if self.has_ended:
            return
        try:
            ended, self._status = os.waitpid(self.pid, 0 if wait else os.WNOHANG)
        except ChildProcessError:  # Another rank has forked it, and it is about to be adopted.
            return
        if ended:
            self.has_ended = True
            processes.kill(-self.pid)
        elif self._signals and self._signals[0][0] <= time.monotonic():
            self._cause = self._cause or "timeout"
            processes.kill(self.pid, self._signals.pop(0)[1])

    def drain(self) -> None:
        """Passes on what the child left. All processes of its run must be gone."""
        for descriptor in self.descriptors:
            while self.read(descriptor):
                pass
            os.close(descriptor)
        os.close(self._questions)

    def last_messages(self) -> list[tuple[str, dict[str, Any]]]:
        """It reads the run's folder."""
        names = {"id": self._request.id, "rank": self._request.rank}
        text = self._output.text() if self._cause != "cancelled" else ""
        return [
            *([("output", names | {"text": text})] if text else []),
            ("exit", names | self._ending()),
        ]

    def _ending(self) -> dict[str, Any]:
        code = os.waitstatus_to_exitcode(self._status)
        if self._cause == "cancelled":
            return {"cause": "cancelled"}
        if self._cause == "memory":
            return {"cause": "memory", "limit": self._memory_limit, "stack": self._stack()}
        if self._cause:
            return {"cause": self._cause, "stack": self._stack()}
        if code < 0:
            return {"cause": "crashed", "signal": _signal_name(-code), "stack": self._stack()}
        return {"cause": "exited", "status": code}

    def _stack(self) -> list[tuple[str, int]]:
        """The files and lines that faulthandler wrote, innermost first."""
        try:
            with open(self._stack_file, "rb") as file:
                dump = file.read().decode("unicode_escape", "replace")
        except OSError:
            return []
        frames = re.findall(r'^ +File "(.*)", line (\d+) in ', dump, re.MULTILINE)
        return [(os.path.realpath(path), int(line)) for path, line in frames]


class Output:
    """The start and the end of what a script prints."""

    def __init__(self) -> None:
        self._head = b""
        self._tail = b""
        self._size = 0

    def add(self, data: bytes) -> None:
        self._size += len(data)
        room = OUTPUT_LIMIT - len(self._head)
        self._head += data[:room]
        self._tail = (self._tail + data[room:])[-OUTPUT_LIMIT:]

    def text(self) -> str:
        dropped = self._size - len(self._head) - len(self._tail)
        gap = f"\n[{dropped:,} bytes left out]\n".encode() if dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
