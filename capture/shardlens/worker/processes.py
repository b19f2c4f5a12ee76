"""Finding and ending the processes below this one. Without /proc it finds none."""

from __future__ import annotations

import contextlib
import ctypes
import math
import os
import signal
import sys
from collections.abc import Callable, Iterable

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_WEIGHT_OF_A_NICE_STEP = 1.25
_MOST_NICE_STEPS = 10


def adopt_orphans(adopts: bool = True) -> None:
    """Keeps every descendant below this process, also one that makes itself a daemon."""
    _prctl(_PR_SET_CHILD_SUBREAPER, adopts)


def die_with_parent(parent: int, by: signal.Signals) -> None:
    _prctl(_PR_SET_PDEATHSIG, by)
    if os.getppid() != parent:
        os.kill(os.getpid(), by)


def wake_on(*signals: signal.Signals) -> int:
    """Returns a descriptor from which the number of each such signal can be read."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    for number in signals:
        signal.signal(number, lambda *_: None)
    return reading


def children(pid: int) -> list[int]:
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            found += map(int, read(f"/proc/{pid}/task/{thread}/children").split())
    return found


def thread_names() -> list[bytes]:
    """Of this process."""
    tasks = os.listdir("/proc/self/task") if sys.platform == "linux" else []
    return [read(f"/proc/self/task/{task}/comm").strip() for task in tasks]


def shared_mappings() -> list[bytes]:
    """Those of this process through which a fork's writes would reach it."""
    return [line for line in read("/proc/self/maps").splitlines() if b" rw-s " in line]


def family(pid: int) -> list[int]:
    members = [pid]
    for member in members:
        members += children(member)
    return members


def kill(pid: int, by: signal.Signals = signal.SIGKILL) -> None:
    """Signals a process, or with a negative id a group, if it still exists."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, by)


def kill_children(spared: Callable[[], Iterable[int]] = set) -> None:
    """Ends and reaps all descendants but the spared children and theirs. Needs `adopt_orphans`.

    `spared` is asked after each listing, so that it can know of one that has just been adopted.
    """
    while doomed := set(children(os.getpid())).difference(spared()):
        for pid in doomed:
            for member in family(pid):
                kill(member)
        for pid in doomed:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, 0)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def share_a_core(pid: int, processes: int) -> None:
    """For one of so many: if cores are short, together they weigh as much as one other process.

    Otherwise the run under Dynamo, which is the longest, would be left to the end, on one core.
    """
    if processes >= usable_cores():
        steps = min(round(math.log(processes, _WEIGHT_OF_A_NICE_STEP)), _MOST_NICE_STEPS)
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, pid, os.getpriority(os.PRIO_PROCESS, 0) + steps)


def wait_for_a_turn() -> None:
    """A message then does not take the core from its sender, and many are handled at once."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def volunteer_for_oom_kill() -> None:
    """When memory runs out, the kernel should pick this process and not the user's editor."""
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as file:
        file.write("1000")


def read(path: str) -> bytes:
    """A file in /proc, which is empty once its process has gone."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except OSError:
        return b""


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))
