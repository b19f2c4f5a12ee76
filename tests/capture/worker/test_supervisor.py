"""The supervisor survives whatever a script does, and leaves nothing behind."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from support.program import write_files
from support.worker import Worker, fake_torch, has_ended, light_worker

# Tells its own id and those of a subprocess and of a daemon, and then waits.
FAMILY = """
    import os, subprocess, time
    plain = subprocess.Popen(["sleep", "600"]).pid
    daemon = int(subprocess.check_output("setsid sleep 600 >/dev/null 2>&1 & echo $!", shell=True))
    tell([os.getpid(), plain, daemon, os.getppid()])
    if "WAIT" in os.environ:
        time.sleep(600)
"""


@pytest.fixture(scope="module")
def light(tmp_path_factory):
    return light_worker(tmp_path_factory.mktemp("light"))


@pytest.fixture(scope="module")
def worker(light):
    with Worker(**light) as running:
        yield running
        assert running.run(light["capture"], "tell(1)").told == [1]
        assert os.listdir(running.greeting["scratch"]) == ["worker.lock"]


def start_family(worker, folder):
    run = worker.start(folder, FAMILY, env={"WAIT": "1"})
    return run, worker.wait(run, until=lambda outcome: outcome.told).told[0]


def test_a_crash_names_its_signal_and_its_line(worker, tmp_path):
    folder = tmp_path / "é 模型"
    folder.mkdir()
    outcome = worker.run(folder, "import ctypes\ntell('before')\nctypes.string_at(0)\n")
    assert outcome.told == ["before"]
    assert (outcome.exit["cause"], outcome.exit["signal"]) == ("crashed", "SIGSEGV")
    assert [str(folder / "train.py"), 3] in outcome.exit["stack"]


def test_os_exit_ends_the_trace_in_order(worker, tmp_path):
    assert worker.run(tmp_path, "import os; os._exit(0)").ending == "finished"
    assert worker.run(tmp_path, "import os; os._exit(3)").ending == "raised"


def test_an_exit_in_native_code_gives_its_status(worker, tmp_path):
    outcome = worker.run(tmp_path, "import ctypes; print('bye'); ctypes.CDLL(None)._exit(7)")
    assert (outcome.ending, outcome.exit["status"], outcome.output) == (None, 7, "bye\n")


def test_a_script_that_never_ends_gets_to_end_its_trace(worker, tmp_path):
    outcome = worker.run(tmp_path, "while True: pass", timeout=0.5)
    assert (outcome.ending, outcome.exit["cause"]) == ("stopped", "timeout")


def test_a_script_that_ignores_the_alarm_is_killed_at_its_line(worker, tmp_path):
    source = "import signal, time\nsignal.signal(signal.SIGALRM, signal.SIG_IGN)\ntime.sleep(600)"
    outcome = worker.run(tmp_path, source, timeout=1)
    assert (outcome.ending, outcome.exit["cause"]) == (None, "timeout")
    assert outcome.exit["stack"][0] == [str(tmp_path / "train.py"), 3]


def test_the_alarm_never_cuts_a_message(worker, tmp_path):
    outcome = worker.run(tmp_path, "while True: tell('x' * 300_000)", timeout=0.3)
    assert outcome.ending == "stopped"


def test_a_flood_of_output_keeps_its_start_and_end(worker, tmp_path):
    source = """
        import os
        print("first")
        for _ in range(50):
            os.write(2, bytes([255]) * 2**20)
        print("last")
    """
    output = worker.run(tmp_path, source).output
    assert output.startswith("first\n") and output.endswith("last\n")
    assert "bytes left out" in output and len(output) < 70_000


def test_stdin_is_empty_and_printed_messages_stay_output(worker, tmp_path):
    source = """
        import sys
        tell(sys.stdin.read())
        print('{"type": "exit", "id": 1, "cause": "exited"}')
        input()
    """
    outcome = worker.run(tmp_path, source)
    assert outcome.told == [""]
    assert outcome.facts("exception")[0]["type"] == "EOFError"
    assert '"exit"' in outcome.output


def test_a_fork_sends_no_records(worker, tmp_path):
    source = "import os\npid = os.fork()\ntell(bool(pid))\nif pid: os.waitpid(pid, 0)"
    outcome = worker.run(tmp_path, source)
    assert outcome.told == [True]
    assert [record[0] for record in outcome.records].count("end") == 1


def test_the_memory_limit_counts_resident_memory_only(worker, tmp_path):
    source = """
        import mmap, time
        space = mmap.mmap(-1, 1 << 40, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000)
        time.sleep(0.3)
        tell("reserved")
        data = b"x" * (200 << 20); time.sleep(600)
    """
    outcome = worker.run(tmp_path, source, memory_limit=100 << 20)
    assert outcome.told == ["reserved"]
    assert (outcome.exit["cause"], outcome.exit["limit"]) == ("memory", 100 << 20)


def test_the_memory_limit_covers_forks(worker, tmp_path):
    source = "import os, time\nif not os.fork(): data = b'x' * (200 << 20)\ntime.sleep(600)"
    assert worker.run(tmp_path, source, memory_limit=100 << 20).exit["cause"] == "memory"


def test_a_run_takes_its_processes_with_it_and_no_others(worker, tmp_path):
    run, others = start_family(worker, tmp_path)
    *own, _ = worker.run(tmp_path, FAMILY).told[0]
    assert all(has_ended(pid, patience=0) for pid in own)
    assert not any(has_ended(pid, patience=0) for pid in others)
    worker.cancel(run)
    assert worker.wait(run).exit["cause"] == "cancelled"
    assert all(has_ended(pid, patience=0) for pid in others[:3])


@pytest.mark.parametrize("victim", ["server", "supervisor", "keeper", "stopped supervisor"])
def test_nothing_is_left_when_a_process_is_killed(light, tmp_path, victim):
    with Worker(**light) as worker:
        _, family = start_family(worker, tmp_path)
        if victim == "supervisor":
            os.kill(family[-1], signal.SIGKILL)
        elif victim == "keeper":
            worker.process.kill()
        else:
            if victim == "stopped supervisor":
                os.kill(family[-1], signal.SIGSTOP)
            worker.close()
        assert all(map(has_ended, [*family, worker.process.pid]))
        assert not os.path.exists(worker.greeting["scratch"])


def test_the_next_worker_removes_an_abandoned_scratch_folder(light, tmp_path):
    options = light | {"env": light["env"] | {"TMPDIR": str(tmp_path)}}
    write_files(tmp_path, {"shardlens-dead/worker.lock": "", "shardlens-notes/mine.txt": ""})
    with Worker(**options) as first, Worker(**options):
        assert os.path.isdir(first.greeting["scratch"])
    assert os.listdir(tmp_path) == ["shardlens-notes"]


def test_the_users_modules_and_the_workers_do_not_meet(worker, tmp_path):
    names = ["profile", "keeper", "jobs", "guard", "backend"]
    write_files(tmp_path, {f"{name}.py": "own = True" for name in names} | {"src/extra.py": ""})
    source = f"""
        import importlib.util, extra
        tell([__import__(name).own for name in {names}])
        tell(importlib.util.find_spec("supervisor"))
    """
    outcome = worker.run(tmp_path, source, env={"PYTHONPATH": "src"})
    assert outcome.told == [[True] * len(names), None]
    assert not list(tmp_path.rglob("__pycache__"))


def test_a_library_without_bytecode_is_compiled_once_and_elsewhere(worker, tmp_path):
    write_files(tmp_path, {"site-packages/library.py": "assert (1, 'warns when it is compiled')"})
    runs = [
        worker.run(tmp_path, "import library", env={"PYTHONPATH": "site-packages"}) for _ in "12"
    ]
    assert ["SyntaxWarning" in outcome.output for outcome in runs] == [True, False]
    assert not list(tmp_path.rglob("__pycache__"))


def test_what_a_run_keeps_is_there_for_the_next(worker, tmp_path):
    script = """
        import os
        from shardlens.guard.bytecode import keep
        print(keep(os.getcwd(), b"version", lambda: print("made") or b"kept").decode())
    """
    outputs = [worker.run(tmp_path, script).output.split() for _ in "12"]
    assert outputs == [["made", "kept"], ["kept"]]


def test_another_shardlens_on_the_path_is_not_used(light, tmp_path):
    write_files(fake_torch(tmp_path), {"shardlens/__init__.py": "raise RuntimeError"})
    (tmp_path / "sitecustomize.py").write_text("print('noise', end='')")
    with Worker(light["capture"], {"PYTHONPATH": str(tmp_path)}) as worker:
        assert worker.greeting["type"] == "ready"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("raise ModuleNotFoundError(name='torch')", "torch is not installed in"),
        ("raise OSError('libcudnn.so.9: missing')", "OSError: libcudnn.so.9: missing"),
        ("__version__ = '2.9.1+cpu'", "has torch 2.9.1+cpu, but shardlens needs 2.10"),
    ],
)
def test_a_torch_that_will_not_do_is_named(tmp_path, source, cause):
    (tmp_path / "torch.py").write_text(source)
    with Worker(env={"PYTHONPATH": str(tmp_path)}) as worker:
        assert cause in worker.greeting["message"]
        assert "--python" in worker.greeting["help"]


def old_pythons():
    named = [shutil.which(f"python{version}") for version in ("2.7", "3.6", "3.8", "3.9", "3.10")]
    managed = map(str, Path.home().glob(".pyenv/versions/*/bin/python"))
    is_old = "import sys; sys.exit(sys.version_info >= (3, 11))"
    for python in filter(None, [*named, *managed]):
        if subprocess.run([python, "-c", is_old], capture_output=True).returncode == 0:
            yield python


def test_an_old_python_is_named():
    pythons = list(old_pythons())
    if not pythons:
        pytest.skip("this machine has no Python older than 3.11")
    for python in pythons:
        with Worker(python=python) as worker:
            assert "but shardlens needs 3.11 or newer" in worker.greeting["message"]


def test_deep_calls_map_no_memory(worker, tmp_path):
    source = """
        import resource
        def descend(depth):
            return depth and descend(depth - 1)
        descend(800)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(1000):
            descend(800)
        tell(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
    """
    (faults,) = worker.run(tmp_path, source).told
    assert faults < 1000
