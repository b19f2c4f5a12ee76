"""Speaks the worker protocol with a real worker, as the server does."""

import functools
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import textwrap
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from support.program import REPOSITORY

CAPTURE = REPOSITORY / "capture"


@functools.cache
def _schema():
    import jsonschema  # A GPU machine without a network may lack it.

    text = (REPOSITORY / "protocol" / "worker.schema.json").read_text()
    return jsonschema.Draft202012Validator(json.loads(text))


def fake_torch(folder, version="2.14.1"):
    """Writes a `torch` that has only what the worker checks, and returns its folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "torch.py").write_text(
        "from unittest.mock import MagicMock\n"
        f"__version__ = {version!r}\n"
        "_C, distributed, UntypedStorage = MagicMock(), MagicMock(), MagicMock()\n"
    )
    return folder


def light_worker(folder, landlock=None, namespaces=True, seccomp=True):
    """Arguments for a `Worker` with the real supervisor and guard, and jobs that need no torch.

    The other arguments take away some of what the kernel has.
    """
    capture = folder / "capture"
    shutil.copytree(CAPTURE, capture, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(
        Path(__file__).with_name("plain_jobs.py"), capture / "shardlens" / "jobs" / "__init__.py"
    )
    (capture / "shardlens/worker/warm/preparation.py").write_text("from shardlens.jobs import *")
    (capture / "shardlens/cluster/link.py").write_text("serve = lambda *_: None")
    if not seccomp:
        with open(capture / "shardlens" / "guard" / "seccomp.py", "a") as module:
            module.write("\n_OLDEST_LINUX = (99, 0)\n")
    if landlock is not None:
        with open(capture / "shardlens" / "guard" / "landlock.py", "a") as module:
            module.write(f"\nlandlock_version = lambda: {landlock}\n")
    env = {"PYTHONPATH": str(fake_torch(folder / "libraries"))}
    return {"capture": capture, "env": env | {"SHARDLENS_NO_NAMESPACES": "" if namespaces else "1"}}


def snapshot(folder):
    """All that a run could change about the files under `folder`."""
    return {
        path: (status.st_mode, status.st_mtime_ns, path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
        if path.name != "train.py" and (status := path.lstat())
    }


def has_ended(pid, patience=30):
    """Waits for a process that is not a child of this one."""
    try:
        handle = os.pidfd_open(pid)
    except ProcessLookupError:
        return True
    try:
        return bool(select.select([handle], [], [], patience)[0])
    finally:
        os.close(handle)


@dataclass
class Outcome:
    """All the messages of one rank of a run."""

    records: list = field(default_factory=list)
    output: str = ""
    inputs: dict | None = None
    exit: dict | None = None

    @property
    def ending(self):
        return next((record[1] for record in self.records if record[0] == "end"), None)

    def facts(self, kind):
        return [r[1] for r in self.records if r[0] == "fact" and r[1]["kind"] == kind]

    @property
    def told(self):
        """What the script passed to `tell`, which the light worker gives it."""
        return [fact["value"] for fact in self.facts("told")]

    def assert_finished(self):
        assert self.ending == "finished", (self.facts("exception"), self.facts("limit"), self.exit)


class Worker:
    def __init__(self, capture=CAPTURE, env=None, python=sys.executable, checked=True, through=()):
        """`through` is a command that starts the interpreter."""
        self._check = _schema().validate if checked else lambda _: None
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(600)
        self.process = subprocess.Popen(
            [*through, python, capture / "shardlens" / "worker" / "start.py"],
            stdin=theirs,
            stdout=theirs,
            env={**os.environ, "CUDA_VISIBLE_DEVICES": "", **(env or {})},
            start_new_session=True,
        )
        theirs.close()
        self._lines = self._socket.makefile("rb")
        self._outcomes = {}
        self._first_ranks = {}
        self.greeting = self._receive()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        self._lines.close()
        self._socket.close()
        self.process.wait(60)

    def run(self, folder, source, **fields):
        """Runs `source`, saved as train.py in `folder`, to its end."""
        return self.wait(self.start(folder, source, **fields))

    def start(self, folder, source, **fields):
        script = folder / "train.py"
        script.write_text(textwrap.dedent(source).lstrip("\n"))
        run = len(self._outcomes) + 1
        self._outcomes[run] = defaultdict(Outcome)
        self._first_ranks[run] = fields.get("rank", 0)
        place = {"script": str(script), "cwd": str(folder), "roots": [str(folder)]}
        self._send({"type": "run", "id": run, "job": "record", **place, **fields})
        return run

    def cancel(self, run):
        self._send({"type": "cancel", "id": run})

    def run_together(self, folder, source, world_size, ranks=None, **fields):
        """Returns {rank: Outcome}. All ranks run, unless `ranks` names some."""
        ranks = list(ranks or range(world_size))
        run = self.start(folder, source, world_size=world_size, ranks=ranks, **fields)
        return {rank: self.wait(run, rank=rank) for rank in ranks}

    def wait(self, run, until=lambda outcome: outcome.exit, rank=None):
        awaited = self._outcomes[run][self._first_ranks[run] if rank is None else rank]
        while not until(awaited):
            message = self._receive()
            outcome = self._outcomes[message["id"]][message["rank"]]
            if message["type"] == "records":
                outcome.records += message["records"]
            elif message["type"] == "output":
                outcome.output += message["text"]
            else:
                setattr(outcome, message["type"], message)
        return awaited

    def _send(self, message):
        self._check(message)
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def _receive(self):
        line = next(line for line in self._lines if line.startswith(b"{"))
        message = json.loads(line)
        self._check(message)
        return message
