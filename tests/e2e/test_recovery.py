"""Whatever happens to a run or to the worker, the server says so and the next edit mends it."""

import contextlib
import os
import signal
import subprocess

import pytest

from shardlens.worker.processes import children, family
from support.backend import share_backend
from support.program import PROGRAM, environment, write_files, write_targets
from support.session import Session, wait_until
from support.worker import has_ended

SCRIPT = """
    import os, subprocess, sys, time, torch
    ones = torch.ones(0 + 1)
    pass
"""
FOREVER = "subprocess.Popen(['sleep', '1000'], start_new_session=True); time.sleep(1000)"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    folder = tmp_path / "temporary"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def test_a_server_outlives_its_runs_and_its_worker_and_leaves_nothing(tmp_path, scratch):
    write_files(tmp_path, {"project/train.py": SCRIPT})
    write_targets(tmp_path / "project", {"train.py": {"world-size": 1, "memory-limit": "900 MB"}})
    with Session(tmp_path / "project" / "train.py") as session:

        def recover(fault):
            size = session.text.count("+ 1") + 1
            session.replace(fault, "pass")
            session.replace("ones(0", "ones(0 + 1")
            session.wait_for_hover("ones =", f"f32[{size}]")
            session.wait_until_current()

        def fails_with(cause):
            wait_until(lambda: any(cause in message for message in session.errors()))

        def run_forever():
            """Returns the worker's two processes, the run and its program."""
            session.replace("pass", FOREVER)
            wait_until(lambda: len(family(session.server.pid)) == 5)
            return family(session.server.pid)[1:]

        session.wait_until_current()
        for fault, cause in {
            "os.kill(os.getpid(), 9)": "SIGKILL",
            "import ctypes; ctypes.string_at(0)": "SIGSEGV",
            "hoard = b'x' * 10**9; time.sleep(1000)": "memory limit",
            "print('x' * 10**7); input()": "EOFError",
        }.items():
            session.replace("pass", fault)
            fails_with(cause)
            recover(fault)

        processes = run_forever()
        (keeper,) = children(session.server.pid)
        os.kill(children(keeper)[0], signal.SIGKILL)
        fails_with("worker")
        assert all(map(has_ended, processes))
        recover(FOREVER)

        processes = run_forever()
        session.server.kill()
        session.server.wait()
        assert all(map(has_ended, processes))
    assert not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("command", "ending"),
    [
        (["validate", "--format=json"], signal.SIGKILL),
        (["compare", "--vary=n=1,2", "--plot=result", "--", "{n}"], signal.SIGTERM),
        (["report", "--output=result"], signal.SIGKILL),
    ],
)
def test_a_command_that_is_killed_leaves_no_process_and_no_file(tmp_path, scratch, command, ending):
    project = tmp_path / "project"
    write_files(project, {"train.py": SCRIPT.replace("pass", FOREVER), "result": "earlier"})
    write_targets(project, {"train.py": {"world-size": 2}})
    share_backend()
    with subprocess.Popen([PROGRAM, *command], cwd=project, env=environment()) as process:
        wait_until(lambda: b"sleep" in b"".join(map(command_line, family(process.pid))))
        processes = family(process.pid)
        process.send_signal(ending)
    assert all(map(has_ended, processes))
    assert (project / "result").read_text() == "earlier"
    assert sorted(os.listdir(project)) == ["result", "shardlens.toml", "train.py"]
    assert not list(scratch.iterdir())


def command_line(pid):
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return file.read()
    return b""
