"""One run as the supervisor sees it: a child, its two pipes and its limits."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import time
from typing import Any

from shardlens.request import Request
from shardlens.worker import child, processes
from shardlens.worker.channel import Lines, send_message, write_all

OUTPUT_LIMIT = 32 << 10  # Bytes kept from the start of the output, and as many from its end.
_GRACE_SECONDS = 3.0  # For a run that has timed out to say where it stands.
_STACK_DUMP_SECONDS = 0.05
_MEMORY_CHECK_SECONDS = 0.1


class Run:
    def __init__(self, request: Request, folder: str, earlier: str | None, replies: int) -> None:
        self._request = request
        self._folder = folder
        self._replies = replies
        self._lines = Lines()
        self._output = Output()
        self._cause: str | None = None
        self._status = 0
        self._memory_checked = time.monotonic()
        # What is sent to the child, and when, if it has not ended by then.
        self._signals = [(time.monotonic() + request.timeout, signal.SIGALRM)]
        self._schedule_kill(request.timeout + _GRACE_SECONDS)

        os.makedirs(folder, 0o700)
        self._records, records = os.pipe()
        self._printed, printed = os.pipe()
        self.descriptors = (self._records, self._printed)
        questions, self._questions = os.pipe()
        supervisor = os.getpid()
        self.pid = os.fork()
        if self.pid == 0:
            child.main(request, folder, earlier, supervisor, records, printed, questions)
        with contextlib.suppress(OSError):  # The child does the same; either may be first.
            os.setpgid(self.pid, self.pid)
        os.close(records)
        os.close(printed)
        os.close(questions)
        for descriptor in self.descriptors:
            os.set_blocking(descriptor, False)

    def read(self, descriptor: int) -> bytes | None:
        """Handles and returns what one of `descriptors` holds: None for now, or b"" for good."""
        try:
            data = os.read(descriptor, 1 << 20)
        except BlockingIOError:
            return None
        if descriptor == self._printed:
            self._output.add(data)
        elif self._cause != "cancelled":
            write_all(self._replies, self._lines.add(data))
        return data

    def ask(self, question: dict[str, Any]) -> None:
        """The job is waiting for it, unless it has ended."""
        with contextlib.suppress(BrokenPipeError):
            send_message(self._questions, "ask", **question)

    def cancel(self) -> None:
        self._cause = "cancelled"
        processes.kill(-self.pid)
        processes.kill(self.pid)

    def enforce_limits(self) -> None:
        now = time.monotonic()
        if self._signals and self._signals[0][0] <= now:
            self._cause = self._cause or "timeout"
            processes.kill(self.pid, self._signals.pop(0)[1])
        elif not self._cause and now - self._memory_checked >= _MEMORY_CHECK_SECONDS:
            self._memory_checked = now
            if processes.exceeds_memory(self.pid, self._memory_limit):
                self._cause = "memory"
                processes.kill(self.pid, child.DUMP_STACK)
                self._signals = [(now + _STACK_DUMP_SECONDS, signal.SIGKILL)]

    def has_ended(self) -> bool:
        ended, self._status = os.waitpid(self.pid, os.WNOHANG)
        if ended:
            processes.kill(-self.pid)
        return bool(ended)

    def finish(self) -> dict[str, Any]:
        """Passes on what the ended child left, and returns the fields of its `exit` message."""
        for descriptor in self.descriptors:
            while self.read(descriptor):
                pass
            os.close(descriptor)
        os.close(self._questions)
        if self._cause == "cancelled":
            return {"cause": "cancelled"}
        if text := self._output.text():
            send_message(self._replies, "output", id=self._request.id, text=text)
        code = os.waitstatus_to_exitcode(self._status)
        if self._cause == "memory":
            return {"cause": "memory", "limit": self._memory_limit, "stack": self._stack()}
        if self._cause:
            return {"cause": self._cause, "stack": self._stack()}
        if code < 0:
            return {"cause": "crashed", "signal": _signal_name(-code), "stack": self._stack()}
        return {"cause": "exited", "status": code}

    @property
    def _memory_limit(self) -> int:
        machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        return self._request.memory_limit or machine // 2

    def _schedule_kill(self, seconds: float) -> None:
        when = time.monotonic() + seconds
        self._signals += [(when, child.DUMP_STACK), (when + _STACK_DUMP_SECONDS, signal.SIGKILL)]

    def _stack(self) -> list[tuple[str, int]]:
        """The files and lines that faulthandler wrote, innermost first."""
        try:
            with open(os.path.join(self._folder, child.STACK_FILE), "rb") as file:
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
