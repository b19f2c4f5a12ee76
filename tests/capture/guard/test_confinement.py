"""Subprocesses, native code and the network."""

import os
import select
import socket
import tempfile
from pathlib import Path

import pytest

from support.program import write_files
from support.worker import snapshot

WRITING_PROGRAMS = """
    import os, subprocess, sys
    python = [sys.executable, "-Sc", "open('a', 'w').write('lost')"]
    subprocess.run(python, check=True)
    subprocess.run(python, check=True, capture_output=True, text=True)
    subprocess.check_call("rm -r b", shell=True, stderr=subprocess.DEVNULL)
    subprocess.check_output(["touch", "new"], stderr=subprocess.STDOUT)
    tell(os.system("echo lost >> run.log"))
    tell(os.spawnlp(os.P_WAIT, "true", "true"))
"""


@pytest.mark.parametrize("kind", ["confined", "unconfined"])
def test_a_script_outlives_the_programs_that_may_not_write(request, project, kind):
    outcome = request.getfixturevalue(kind).run(project, WRITING_PROGRAMS)
    outcome.assert_finished()
    assert outcome.told == [0, 0]
    assert "rm -r b" in [fact["target"] for fact in outcome.facts("guarded")]
    assert not outcome.inputs["complete"]


def test_programs_that_only_read_work_and_fail_as_usual(confined, project):
    source = """
        import subprocess
        tell(subprocess.check_output(["cat", "a"], text=True))
        tell(subprocess.call("echo complaint >&2; exit 3", shell=True))
        tell(subprocess.call("echo fine > $TMPDIR/file 2> /dev/null", shell=True))
    """
    outcome = confined.run(project, source)
    assert (outcome.told, outcome.output) == (["old a", 3, 0], "complaint\n")


WATCHED = ["mounted", "mounted_as_user", "confined", "confined_as_user"]


@pytest.mark.parametrize("guarded", ["mounted", "mounted_as_user"], indirect=True)
@pytest.mark.parametrize("env", [{}, {"START_APART": "1"}])
def test_each_rank_has_its_own_overlay_however_it_starts(guarded, project, env):
    source = """
        import os, subprocess, time
        subprocess.run(f"echo {os.getpid()} >> a && chmod +x a", shell=True, check=True)
        time.sleep(0.2)
        tell(open("a").read() == f"old a{os.getpid()}\\n" and os.access("a", os.X_OK))
        tell(os.getuid() == 0 or "CapPrm:\\t0000000000000000" in open("/proc/self/status").read())
        tell(FIRST_PROCESS)
    """
    ranks = guarded.run_together(project, source, 3, env=env)
    assert [outcome.told[:2] for outcome in ranks.values()] == [[True, True]] * 3
    assert len({outcome.told[2] for outcome in ranks.values()}) == (3 if env else 1)


@pytest.mark.parametrize("guarded", WATCHED, indirect=True)
def test_programs_and_native_code_change_no_mode_owner_or_time(guarded, project):
    source = """
        import os, posix, subprocess
        subprocess.run("chmod -R a-w . link/c && touch -d 2001-01-01 a", shell=True, check=True)
        subprocess.run("ln -s $PWD/a $TMPDIR/a && chmod 0 $TMPDIR/a", shell=True, check=True)
        posix.fchmod(os.open("b/a", os.O_RDONLY), 0), posix.utime("run.log", (1, 1))
    """
    guarded.run(project, source).assert_finished()


@pytest.mark.parametrize("guarded", WATCHED, indirect=True)
def test_data_in_shared_memory_stays_and_nothing_is_left_there(guarded, project):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        write_files(Path(folder), {"data": "kept", "more": "kept"})
        before, made = snapshot(Path(folder)), f"{folder}-made"
        source = f"""
            import multiprocessing, subprocess
            subprocess.run("echo lost > {folder}/more; rm -r {folder}", shell=True, check=True)
            tell(subprocess.check_output("echo new > {made}; cat {made}", shell=True, text=True))
            with multiprocessing.Lock():
                tell("locked")
        """
        assert guarded.run(project, source).told == ["new\n", "locked"]
        assert snapshot(Path(folder)) == before
        assert not os.path.exists(made)


def test_a_large_file_is_not_copied_for_a_program_or_a_rename(mounted, tmp_path):
    with open(tmp_path / "large", "wb") as file:
        file.truncate(1 << 30)
    source = """
        import os, subprocess
        tell(subprocess.run("echo >> large", shell=True, capture_output=True, text=True).stderr)
        os.rename("large", "older")
        tell(os.path.getsize("older"))
    """
    refusal, size = mounted.run(tmp_path, source).told
    assert ("Permission denied" in refusal, size) == (True, 1 << 30)


NATIVE_OPEN = """\
import ctypes, os
def open_natively(path, remark):
    if not ctypes.CDLL(None, use_errno=True).fopen(path.encode(), b"w"):
        raise Exception(f"{os.strerror(ctypes.get_errno())} ({remark.format(path)})")
"""


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("import posix; posix.remove('a')", "may not change anything"),
        ("import io; io.FileIO('a', 'w')", "may not change anything"),
        ("import os; os.system('cp a made'); open('made')", "`cp a made` was not allowed"),
        ("import posix; open('made', 'w'); posix.stat('made')", "native code"),
        ("import os; os.mkdir('made'); open_natively('made/log.h5', 'cannot open {}')", "native"),
        ("import os; os.mkdir('made'); open_natively('made/log.h5', 'os error 2')", "native"),
        ("import os; os.execvp('touch', ['touch', 'made'])", "starts another program"),
    ],
)
def test_what_the_guard_breaks_is_not_the_scripts_error(confined, project, source, cause):
    outcome = confined.run(project, NATIVE_OPEN + source)
    assert (outcome.ending, outcome.facts("exception")) == ("stopped", [])
    assert cause in outcome.facts("limit")[0]["message"]


@pytest.mark.parametrize("call", ["open('made/log.h5')", "open_natively('other/log.h5', '{}')"])
def test_a_file_that_would_be_missing_is_the_scripts_error(confined, project, call):
    outcome = confined.run(project, f"{NATIVE_OPEN}import os; os.mkdir('made'); {call}")
    assert (outcome.ending, outcome.facts("limit")) == ("raised", [])


@pytest.fixture
def servers(tmp_path):
    """A TCP, a UDP and a Unix server on this machine, and the Python that names them."""
    with (
        socket.create_server(("127.0.0.1", 0)) as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.socket(socket.AF_UNIX) as unix,
    ):
        udp.bind(("127.0.0.1", 0))
        unix.bind(path := str(tmp_path / "s"))
        unix.listen()
        names = f"import socket\ntcp, udp, unix = {tcp.getsockname(), udp.getsockname(), path}\n"
        yield names, lambda: bool(select.select([tcp, udp, unix], [], [], 0)[0])


CLIENTS = [
    "import http.client; http.client.HTTPConnection(*tcp).request('POST', '/loss')",
    "import asyncio; asyncio.run(asyncio.open_connection(*tcp))",
    "socket.socket(type=socket.SOCK_DGRAM).sendto(b'loss', udp)",
    "s = socket.socket(type=socket.SOCK_DGRAM); s.connect(udp); s.send(b'loss')",
    "socket.socket(socket.AF_UNIX).connect(unix)",
]


@pytest.mark.parametrize("client", CLIENTS)
def test_the_network_is_off(unconfined, project, servers, client):
    names, was_reached = servers
    outcome = unconfined.run(project, names + client)
    assert not was_reached()
    assert "allow-network = true" in outcome.facts("limit")[0]["help"]
    assert outcome.facts("guarded")[0]["action"] == "network"


def test_native_code_is_kept_off_the_network_too(confined, project, servers):
    names, was_reached = servers
    source = names + "import _socket; tell(_socket.socket().connect_ex(tcp))\n"
    if confined.greeting["landlock"] >= 10:
        source += "_socket.socket(type=socket.SOCK_DGRAM).sendto(b'loss', udp)"
    assert confined.run(project, source).told != [0]
    assert not was_reached()


def test_the_network_can_be_allowed(confined, project, servers):
    names, was_reached = servers
    outcome = confined.run(project, names + "socket.create_connection(tcp)", allow_network=True)
    outcome.assert_finished()
    assert was_reached()
    assert not outcome.inputs["complete"]


def test_processes_of_one_run_can_talk(confined, project):
    source = """
        import multiprocessing, socket
        socket.socket().bind(("127.0.0.1", 0))
        with multiprocessing.get_context("fork").Manager() as manager:
            tell(list(manager.list([1, 2])))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            tell(pool.map(abs, [-3]))
    """
    assert confined.run(project, source).told == [[1, 2], [3]]
