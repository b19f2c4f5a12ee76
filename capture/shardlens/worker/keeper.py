"""The first process. It runs nothing that can crash or hang, so it can always clean up."""

from __future__ import annotations

import os
import select
import signal
import sys
import traceback
from typing import NoReturn

from shardlens.worker import processes, scratch, supervisor
from shardlens.worker.channel import send_message, write_all
from shardlens.worker.warm.frames import with_room_for_frames

_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


def main() -> NoReturn:
    requests, replies = _claim_standard_streams()
    try:
        folder = scratch.create()
    except OSError as error:
        message = f"cannot create a scratch folder: {error}"
        send_message(replies, "unusable", message=message, help="set TMPDIR to a writable folder")
        os._exit(1)
    processes.adopt_orphans()
    keeper = os.getpid()
    child = os.fork()
    try:
        if child:
            os.close(replies)
            status = _wait(child, requests)
        else:
            processes.die_with_parent(keeper, signal.SIGTERM)
            with_room_for_frames(lambda: supervisor.serve(requests, replies, folder))
            status = 0
    except BrokenPipeError:
        status = 0
    except BaseException:
        traceback.print_exc()
        status = 1
    processes.kill_children()
    scratch.remove(folder)
    os._exit(status)


def _claim_standard_streams() -> tuple[int, int]:
    """Moves the protocol out of reach of whatever reads stdin or prints."""
    sys.stdout.flush()
    requests, replies = os.dup(0), os.dup(1)
    write_all(replies, b"\n")  # Ends what a start-up file may have printed.
    nothing = os.open(os.devnull, os.O_RDONLY)
    os.dup2(nothing, 0)
    os.close(nothing)
    os.dup2(2, 1)
    return requests, replies


def _wait(child: int, requests: int) -> int:
    """Returns, with a shell's exit status, when the supervisor or the server has gone."""
    signals = processes.wake_on(signal.SIGCHLD, *_STOP_SIGNALS)
    poller = select.poll()
    poller.register(signals, select.POLLIN)
    poller.register(requests, select.POLLHUP | getattr(select, "POLLRDHUP", 0))
    while True:
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            code = os.waitstatus_to_exitcode(status)
            return code if code >= 0 else 128 - code
        ready = dict(poller.poll())
        if requests in ready or not set(os.read(signals, 256)).isdisjoint(_STOP_SIGNALS):
            processes.kill(child)
            os.waitpid(child, 0)
            return 0
