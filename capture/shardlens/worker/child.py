"""The forked processes of a run: a rank, and the matcher."""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import json
import os
import pkgutil
import resource
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Container, Iterator
from multiprocessing.connection import Connection
from typing import Any, BinaryIO, NamedTuple, NoReturn

from shardlens import guard
from shardlens.request import Record, Request
from shardlens.worker import processes
from shardlens.worker.channel import encode, flush_output, send_message, write_all
from shardlens.worker.siblings import Siblings
from shardlens.worker.snapshots import Taker

DUMP_STACK = signal.SIGXCPU  # Training scripts have their own uses for SIGUSR1 and SIGUSR2.

_exit = os._exit


class Descriptors(NamedTuple):
    """A rank's ends of what connects it with the supervisor."""

    records: int
    printed: int
    questions: int
    native_calls: int
    snapshots: tuple[int, int] | None
    """For the early one, and for the other."""
    siblings: dict[int, int]
    """By their ranks, for those that it is to fork."""


def main(request: Request, folder: str, parent: int, ends: Descriptors) -> NoReturn:
    try:
        os.dup2(ends.printed, 1)
        os.dup2(ends.printed, 2)
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")  # type: ignore[union-attr]
        own = (ends.records, ends.questions, ends.native_calls, *(ends.snapshots or ()))
        _leave_supervisor(
            parent, keep={*own, *ends.siblings.values(), request.matcher, request.supervisor}
        )
        _report_crashes(stack_file(folder, request))
        _run(request, folder, parent, ends)
    except BaseException:
        traceback.print_exc()
    finally:
        flush_output()
        _exit(1)


def fork_matcher(descriptors: dict[int, int], world_size: int) -> int:
    """`descriptors` lead to the ranks. It runs none of the user's code."""
    supervisor = os.getpid()
    if pid := os.fork():
        return pid
    try:
        from shardlens.cluster.link import serve

        _leave_supervisor(supervisor, keep=set(descriptors.values()))
        processes.wait_for_a_turn()
        serve({rank: Connection(each) for rank, each in descriptors.items()}, world_size)
    except BaseException:
        traceback.print_exc()
    finally:
        _exit(0)


def stack_file(folder: str, request: Request) -> str:
    return os.path.join(folder, f"stack-{request.job}-{request.attempt}-{request.rank}")


def _run(request: Request, folder: str, parent: int, ends: Descriptors) -> NoReturn:
    from shardlens import jobs

    os.chdir(request.cwd)
    import_folders = _arrange_imports(request)
    report = guard.begin_run(request, folder)
    sender = Sender(ends.records, request, report)
    _make_exit_orderly(sender.is_own_process)

    def end() -> NoReturn:
        sender.send_message("inputs", **report.inputs())
        flush_output()
        _exit(0)

    if request.job == "validate":
        from shardlens.jobs.validate.job import serve

        # It runs no script, and so needs no guard: its ranks do.
        reply = functools.partial(sender.reply, os.fdopen(ends.questions, "rb"))
        serve(request, sender.send, reply, report.amend)
    else:
        guard.install(request, ends.native_calls, import_folders, list(ends.siblings))
        if request.options.get("scout"):
            jobs.run(request, sender.send, end_scout=end)
        else:
            jobs.run(request, sender.send, **_forks(request, folder, parent, ends, sender))
    end()


def _forks(
    request: Request, folder: str, parent: int, ends: Descriptors, sender: Sender
) -> dict[str, Taker | Siblings]:
    """What the job may fork: a snapshot, or the other ranks."""

    def resume(later: Request, descriptors: list[int]) -> None:
        records, printed = descriptors
        _move(records, ends.records)
        _move(printed, 1)
        os.dup2(1, 2)
        sender.speak_for(later)

    def become(sibling: Request, descriptors: list[int]) -> None:
        processes.die_with_parent(parent, signal.SIGKILL)
        processes.adopt_orphans()
        _report_crashes(stack_file(folder, sibling))
        assert request.matcher is not None
        _move(descriptors.pop(), request.matcher)
        resume(sibling, descriptors)

    if ends.siblings:
        return {"siblings": Siblings(request.rank, list(ends.siblings.values()), become)}
    if ends.snapshots:
        return {"snapshots": Taker(*ends.snapshots, (1, 2, ends.records), resume, sender.pack)}
    return {}


def _move(descriptor: int, number: int) -> None:
    os.dup2(descriptor, number, inheritable=os.get_inheritable(number))
    os.close(descriptor)


class Sender:
    """Sends whole messages, from any thread of this process and from none of its forks."""

    def __init__(self, descriptor: int, request: Request, report: guard.Report) -> None:
        self._descriptor = descriptor
        self._report = report
        self.speak_for(request)

    def speak_for(self, request: Request) -> None:
        """Also for a fork that goes on as another run, or as another rank."""
        self._report.request = request
        self._names = {"id": request.id, "rank": request.rank}
        self._pid = os.getpid()
        self._lock = threading.RLock()

    def is_own_process(self) -> bool:
        return os.getpid() == self._pid

    def send(self, records: list[Record]) -> None:
        if self.is_own_process():
            with _alarm_deferred():
                self.send_message("records", records=self._report.amend(records))

    def pack(self, records: list[Record]) -> Callable[[], None]:
        encoded = encode(records)

        def send() -> None:
            head = encode({"type": "records", **self._names, "repeated": True}).removesuffix(b"}")
            write_all(self._descriptor, b'%b,"records":%b}\n' % (head, encoded))

        return send

    def reply(self, questions: BinaryIO, answer: dict[str, Any]) -> dict[str, Any]:
        """Returns the server's next question."""
        with _alarm_deferred():
            self.send_message("answer", **answer)
        question: dict[str, Any] = json.loads(questions.readline())["body"]
        return question

    def send_message(self, kind: str, **fields: Any) -> None:
        if self.is_own_process():
            with self._lock:
                send_message(self._descriptor, kind, **self._names, **fields)


@contextlib.contextmanager
def _alarm_deferred() -> Iterator[None]:
    """The time-out's handler raises, which must not happen half-way through a line."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    rung: list[int] = []
    handler = signal.signal(signal.SIGALRM, lambda number, _: rung.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGALRM, handler)
        if rung:
            signal.raise_signal(signal.SIGALRM)


def _leave_supervisor(parent: int, keep: Container[int | None]) -> None:
    os.setpgid(0, 0)
    processes.die_with_parent(parent, signal.SIGKILL)
    processes.adopt_orphans()
    processes.volunteer_for_oom_kill()
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGCHLD, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    # The server's channel and other runs' pipes. Files that libraries hold open stay.
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):
            if descriptor > 2 and descriptor not in keep and not os.path.isfile(descriptor):
                os.close(descriptor)


def _report_crashes(path: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(descriptor, all_threads=False)
    faulthandler.register(DUMP_STACK, descriptor, all_threads=True)


def _arrange_imports(request: Request) -> list[str]:
    """Makes imports find what they would in a new interpreter. Returns the script's own folders."""
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # For the programs that the script starts.
    entries = request.env.get("PYTHONPATH", "").split(os.pathsep)
    folders = [os.path.abspath(entry) for entry in entries if entry]
    sys.path[:0] = folders
    folders.append(os.path.dirname(request.script) if request.script else request.cwd)
    # The warm-up imported much that the script may never have, such as `profile` and `trace`.
    own = {module.name for module in pkgutil.iter_modules(folders)}
    own -= {"shardlens", "torch", "__main__", *sys.builtin_module_names}
    shadowed = {
        name
        for name in own & sys.modules.keys()
        if (origin := getattr(sys.modules[name].__spec__, "origin", None)) != "frozen"
        and not (origin and _lies_in(origin, name, folders))
    }
    if shadowed:
        for name in [name for name in sys.modules if name.partition(".")[0] in shadowed]:
            del sys.modules[name]
    return folders


def _lies_in(origin: str, name: str, folders: list[str]) -> bool:
    return os.path.realpath(origin).startswith(
        tuple(os.path.join(os.path.realpath(folder), name) for folder in folders)
    )


def _make_exit_orderly(is_own_process: Callable[[], bool]) -> None:
    """Scripts end with `os._exit` to avoid a hang at shutdown. It would lose the last records."""
    thread = threading.get_ident()

    def exit_in_order(status: int) -> NoReturn:
        if is_own_process() and threading.get_ident() == thread:
            raise SystemExit(status)
        _exit(status)

    os._exit = exit_in_order
