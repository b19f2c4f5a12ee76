"""Forks the processes of a validation, and calls them."""

from __future__ import annotations

import contextlib
import ctypes
import faulthandler
import gc
import os
import signal
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Pipe, wait
from typing import Any

from shardlens.jobs.validate.errors import Incomparable, Limit, own_code, own_fault
from shardlens.jobs.validate.ranks.channel import Channel

_SET_PARENT_DEATH_SIGNAL = 1


class Process:
    """The coordinator's end of a rank. It has no `pid` when it runs on another host."""

    def __init__(self, name: str, channel: Channel, pid: int | None = None) -> None:
        self.name = name
        self.channel = channel
        self._pid = pid

    def call(self, method: str, *arguments: Any) -> Any:
        self.send("call", method, arguments)
        return self.result()

    def send(self, *message: Any) -> None:
        try:
            self.channel.send(message)
        except OSError:
            raise self._death() from None

    def receive(self) -> tuple[Any, ...]:
        """Raises what the process raised."""
        try:
            message = self.channel.receive()
        except (EOFError, OSError):
            raise self._death() from None
        if message[0] == "raise":
            raise message[1]
        return message

    def result(self) -> Any:
        return self.receive()[1]

    def end(self) -> int:
        """Kills the process if it still runs, and returns its wait status."""
        self.channel.connection.close()
        pid, self._pid = self._pid, None
        if pid is None:
            return 0
        os.kill(pid, signal.SIGKILL)
        return os.waitpid(pid, 0)[1]

    def _death(self) -> Limit:
        code = os.waitstatus_to_exitcode(self.end())
        how = f" of {signal.Signals(-code).name}" if code < 0 else ""
        way_out = "a kernel or an extension crashed; the script's own output may tell which"
        if code == -signal.SIGKILL:
            way_out = "if memory ran out, select a smaller model with `validate-args`"
        return Limit(f"the process of {self.name} died{how}", way_out)


def call_all(calls: Sequence[tuple[Process, str, tuple[Any, ...]]]) -> list[Any]:
    """Runs the calls side by side. The first failure ends the wait for the others."""
    for process, method, arguments in calls:
        process.send("call", method, arguments)
    waiting = {process.channel.connection: index for index, (process, *_) in enumerate(calls)}
    results: list[Any] = [None] * len(calls)
    while waiting:
        for connection in wait(list(waiting)):
            index = waiting.pop(connection)  # type: ignore[call-overload]
            results[index] = calls[index][0].result()
    return results


class Processes(contextlib.AbstractContextManager["Processes"]):
    """None of them outlives the `with` block, or the coordinator."""

    def __init__(self) -> None:
        self._all: list[Process] = []

    def __exit__(self, *_: object) -> None:
        for process in self._all:
            process.end()

    def adopt(self, process: Process) -> Process:
        self._all.append(process)
        return process

    def fork(self, name: str, main: Callable[[Channel], None], quiet: bool) -> Process:
        """`quiet` discards what the process prints."""
        ours, theirs = Pipe()
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
            for connection in [ours, *(process.channel.connection for process in self._all)]:
                connection.close()
            _run_child(main, Channel(theirs), quiet)
        theirs.close()
        return self.adopt(Process(name, Channel(ours), pid))


def answer(channel: Channel, work: Callable[[], Any]) -> None:
    """Sends the result of `work`, or its failure, to the coordinator."""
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


def _run_child(main: Callable[[Channel], None], channel: Channel, quiet: bool) -> None:
    try:
        if sys.platform == "linux":
            ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, int(signal.SIGKILL))
        gc.freeze()
        gc.enable()
        faulthandler.enable(os.dup(2))
        for descriptor in (1, 2) if quiet else ():
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
        main(channel)
    except (EOFError, ConnectionError):
        pass  # The coordinator has gone.
    except BaseException:
        traceback.print_exc()
    finally:
        # The guard replaces `os._exit`, and nothing of the coordinator's stack may run here.
        ctypes.CDLL(None)._exit(0)
