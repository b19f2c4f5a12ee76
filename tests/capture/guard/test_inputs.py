"""A run reports all that it read, or that it cannot tell."""

import os
import sqlite3

import pytest

from support.program import write_files
from support.worker import Worker, light_worker

READERS = {
    "import importlib.util as u; s = u.spec_from_file_location('m', 'x/m.py'); "
    "s.loader.exec_module(u.module_from_spec(s))": ("found", "x/m.py"),
    "import runpy; runpy.run_path('x/m.py')": ("found", "x/m.py"),
    "import pkgutil; pkgutil.get_data('x', 'data')": ("found", "x/data"),
    "import io; io.FileIO('x/data').read()": ("found", "x/data"),
    "import linecache; linecache.getline('x/data', 1)": ("found", "x/data"),
    "import pkgutil; list(pkgutil.iter_modules(['x']))": ("listed", "x"),
    "import sqlite3; sqlite3.connect('file:x/db?mode=ro', uri=True)": ("found", "x/db"),
    "import os; os.path.realpath('x/link')": ("found", "x/link"),
    "open('x/data', 'a').write('more'); open('x/data').read()": ("found", "x/data"),
    "import importlib.metadata as m; list(m.distributions())": ("searched", ""),
    "import random": ("missing", "random.py"),
}
NATIVE_READERS = {
    "libc.fopen(b'x/data', b'r')": ("found", "x/data"),
    "libc.fopen(b'x/none', b'r')": ("missing", "x/none"),
    "libc.access(b'x/none', 0)": ("missing", "x/none"),
    "libc.opendir(b'x')": ("listed", "x"),
}
LIBC = "import ctypes; libc = ctypes.CDLL(None)\n"


@pytest.fixture
def folder(tmp_path):
    write_files(tmp_path, {"x/__init__.py": "", "x/m.py": "", "x/data": "1"})
    (tmp_path / "x/link").symlink_to("data")
    sqlite3.connect(tmp_path / "x/db").execute("create table runs (loss)")
    return tmp_path


def assert_reported(outcome, folder, kind, name):
    outcome.assert_finished()
    assert outcome.inputs["complete"]
    assert str(folder / name) in map(os.path.abspath, outcome.inputs[kind])


@pytest.mark.parametrize("guarded", ["mounted_as_user", "confined", "unconfined"], indirect=True)
@pytest.mark.parametrize("source", READERS)
def test_what_python_reads(guarded, folder, source):
    assert_reported(guarded.run(folder, source), folder, *READERS[source])


@pytest.mark.parametrize("guarded", ["mounted_as_user", "confined"], indirect=True)
@pytest.mark.parametrize("source", NATIVE_READERS)
def test_what_native_code_reads(guarded, folder, source):
    assert_reported(guarded.run(folder, LIBC + source), folder, *NATIVE_READERS[source])


@pytest.mark.parametrize("guarded", ["mounted_as_user", "confined", "unconfined"], indirect=True)
def test_a_walk_looks_at_no_file_until_it_is_asked_to(guarded, folder):
    source = """
        import os
        open("log", "w").close()
        tell(sorted(next(os.walk("x"))[2]))
        tell([each.stat().st_size for each in os.scandir("x") if each.name == "m.py"])
    """
    outcome = guarded.run(folder, source)
    assert outcome.told == [["__init__.py", "data", "db", "link", "m.py"], [0]]
    assert_reported(outcome, folder, "listed", "x")
    assert_reported(outcome, folder, "found", "x/m.py")
    assert str(folder / "x/db") not in outcome.inputs["found"]


def test_without_seccomp_a_run_of_native_code_is_not_repeatable(unconfined, folder):
    assert not unconfined.run(folder, LIBC + "libc.fopen(b'x/data', b'r')").inputs["complete"]


@pytest.mark.parametrize(
    ("source", "variables", "environment"),
    [
        ("import os; os.getenv('TERM'), 'DEBUG' in os.environ", {"TERM", "DEBUG"}, []),
        ("import os; os.environb.get(b'DEBUG')", {"DEBUG"}, []),
        ("import shutil; shutil.which('git')", {"PATH"}, []),
        ("import os; os.environ.copy()", set(), ["all"]),
        (LIBC + "libc.getenv(b'DEBUG')", set(), ["most"]),
    ],
)
def test_variables(confined, folder, source, variables, environment):
    inputs = confined.run(folder, source).inputs
    assert {"TERM", "DEBUG", "PATH"}.intersection(inputs["variables"]) == variables
    assert inputs["environment"] == environment


@pytest.mark.parametrize("ending", ["raise", "pass", "raise RuntimeError('failed') from None"])
def test_a_full_scratch_disk_is_the_machines_fault(tmp_path, folder, ending):
    (small := tmp_path / "small").mkdir()
    mount = f'mount -t tmpfs -o size=4m tmpfs {small} && exec "$@"'
    through = ("unshare", "--map-root-user", "--mount", "sh", "-c", mount, "sh")
    if os.spawnlp(os.P_WAIT, "unshare", *through, "true"):
        pytest.skip("needs mount namespaces")
    options = light_worker(tmp_path / "worker")
    options["env"]["TMPDIR"] = str(small)
    source = f"try:\n open('big', 'wb').write(bytes(8 << 20))\nexcept OSError:\n {ending}"
    with Worker(**options, through=through) as worker:
        outcome = worker.run(folder, source)
    assert (outcome.facts("exception"), outcome.inputs["complete"]) == ([], False)
    if ending != "pass":
        assert f"{small} has no room" in outcome.facts("limit")[0]["message"]
