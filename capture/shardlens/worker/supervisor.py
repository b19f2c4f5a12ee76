"""Takes the server's requests, and forks and watches the processes of each."""

from __future__ import annotations

import itertools
import json
import os
import platform
import resource
import selectors
import signal
import time
from typing import Any

from shardlens import guard
from shardlens.request import Request
from shardlens.worker import processes, scratch
from shardlens.worker.channel import PROTOCOL, Lines, send_message
from shardlens.worker.origins import Origins
from shardlens.worker.run import Run
from shardlens.worker.warm_up import Unusable, warm_up

_CHECK_SECONDS = 0.1


def serve(requests: int, replies: int, folder: str) -> None:
    """Returns when the server has gone. The caller ends what still runs and removes `folder`."""
    # Importing Dynamo creates this folder.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.path.join(folder, "inductor")
    # Each rank takes four descriptors, and the usual limit is 1024.
    usual, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(usual, min(most, 1 << 13)), most))
    guard.prepare()
    kernel = guard.examine_kernel(trial := os.path.join(folder, "trial"))
    scratch.remove(trial)
    try:
        torch_version = warm_up()
    except Unusable as error:
        send_message(replies, "unusable", message=error.message, help=error.help)
        return
    send_message(
        replies,
        "ready",
        protocol=PROTOCOL,
        python=platform.python_version(),
        torch=torch_version,
        **kernel._asdict(),
        scratch=folder,
        files=guard.library_files(),
    )
    Supervisor(requests, replies, folder).loop()


class Supervisor:
    def __init__(self, requests: int, replies: int, folder: str) -> None:
        self._requests = requests
        self._replies = replies
        self._folder = folder
        self._lines = Lines()
        self._runs: dict[int, Run] = {}
        self._origins = Origins()
        processes.adopt_orphans()
        self._signals = processes.wake_on(signal.SIGCHLD, signal.SIGTERM)
        self._selector = selectors.PollSelector()
        self._selector.register(requests, selectors.EVENT_READ)
        self._selector.register(self._signals, selectors.EVENT_READ)

    def loop(self) -> None:
        watched = 0.0
        while True:
            ready = self._selector.select(_CHECK_SECONDS if self._runs else None)
            for key, _ in ready:
                # What came before it may have ended its run, and given its number to another.
                if self._selector.get_map().get(key.fd) is not key:
                    continue
                if key.fd == self._signals:
                    if signal.SIGTERM in os.read(self._signals, 256):
                        return
                elif key.fd == self._requests:
                    if not (data := os.read(self._requests, 1 << 20)):
                        return
                    for line in self._lines.add(data).splitlines():
                        self._handle(json.loads(line))
                elif key.data.read(key.fd) == b"":
                    self._selector.unregister(key.fd)
            # A rank waits for each of its calls on files, and an import makes thousands.
            is_busy = ready and all(isinstance(key.data, guard.NativeCalls) for key, _ in ready)
            if not is_busy or time.monotonic() - watched > _CHECK_SECONDS:
                watched = time.monotonic()
                for run_id, run in list(self._runs.items()):
                    if run.watch():
                        self._finish(run_id)

    def _handle(self, message: dict[str, Any]) -> None:
        run_id = message["id"]
        kind = message.pop("type")
        if kind == "run":
            self._start(message)
        elif kind == "ask":
            if run_id in self._runs:
                self._runs[run_id].ranks[0].ask(message)
        elif run_id in self._runs:
            self._runs[run_id].cancel()

    def _start(self, fields: dict[str, Any]) -> None:
        request = Request(**fields)
        folder = self._folder_of(request.id)
        if request.resume:
            self._resume(request, folder)
            return
        self._runs[request.id] = Run(request, folder, self._replies, self._selector)

    def _resume(self, request: Request, folder: str) -> None:
        # A snapshot is the child of the run that it came from, until that has gone.
        for run_id, run in list(self._runs.items()):
            if run.snapshot_name == request.snapshot:
                run.cancel()
                run.ranks[0].end()
                self._finish(run_id)
        origin = self._origins.get(request.snapshot)
        if origin and (snapshot := origin.choose(request)):
            self._runs[request.id] = Run(request, folder, self._replies, self._selector, snapshot)
        else:
            send_message(self._replies, "exit", id=request.id, rank=0, cause="exited", status=0)

    def _finish(self, run_id: int) -> None:
        run = self._runs.pop(run_id)
        replaced = self._origins.inherit(run)
        processes.kill_children(self._pids_in_use)
        run.close()
        exits = [rank.last_messages() for rank in run.ranks if rank.reports]
        for each in (run, *replaced):
            if not self._origins.needs(each):
                each.release()
        for kind, fields in itertools.chain(*exits):
            send_message(self._replies, kind, **fields)

    def _pids_in_use(self) -> list[int]:
        return [*self._origins.pids(), *(pid for run in self._runs.values() for pid in run.pids)]

    def _folder_of(self, run_id: int) -> str:
        return os.path.join(self._folder, str(run_id))
