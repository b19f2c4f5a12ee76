"""Scripts and interpreters that cannot be checked, and scripts as people save them."""

import json
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from support.program import shardlens, write_files, write_targets

NEEDS_DATA = b"""import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--data", required=True)
parser.parse_args()
"""
CONVERGES = b"""import sys, torch
model = torch.nn.Linear(512, 512)
optimizer = torch.optim.SGD(model.parameters())
if model(torch.ones(512, 512)).mean().item() < 1e3: sys.exit(0)
"""
# The source, then the line, the cause and the way out that its message must name.
UNCHECKED = {
    "early.py": (b"print('no data')\nraise SystemExit\n", 2, "exited before", "arguments"),
    "converges.py": (CONVERGES, 4, "inside its first training step", "`args`"),
    "aborts.py": (b"import os\nos.abort()\n", 2, "SIGABRT", "native code"),
    "segfaults.py": (b"import ctypes\n\nctypes.string_at(0)\n", 3, "SIGSEGV", "native code"),
}
FAULTY = {
    "needs_data.py": (NEEDS_DATA, 4, "arguments are required: --data", "-- ARGUMENTS"),
    "imports.py": (b"\nimport no_such_package\n", 2, "no_such_package", "--python"),
    "half_typed.py": (b"x = 1\ndef f(:\n", 2, "SyntaxError", ""),
    "latin.py": (b"x = 1\r\ny = 2\r\nz = 'caf\xe9'\r\n", 3, "'utf-8' codec can't decode", ""),
    "no_codec.py": (b"# coding: nope\n", 1, "unknown encoding: nope", ""),
    "utf16.py": ("x = 1\n".encode("utf-16"), 1, "save it as UTF-8", ""),
    "null.py": (b"x = 1\ny = '\0'\n", 2, "null byte", ""),
}
CLEAN = "# One\n# Two\nname = 'é'; raise ValueError(name)\n"
SAVED = {
    "clean.py": CLEAN.encode(),
    "windows.py": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old_mac.py": CLEAN.replace("\n", "\r").encode(),
    "declared.py": CLEAN.replace("One", "coding: latin-1").encode("latin-1"),
    "stray_byte.py": CLEAN.encode().replace(b"Two", b"caf\xe9"),
    "mon modèle (2)/train.PY": CLEAN.rstrip().encode(),
}


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts")
    sources = SAVED | {name: case[0] for name, case in (UNCHECKED | FAULTY).items()}
    for name, source in (sources | {"library.py": b"def main(): pass\n"}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(source)
    names = [*sources, "library.py", "gone.py"]
    write_targets(folder, {name: {"world-size": 1} for name in names})
    result = shardlens("check", "--format", "json", "--fail-on", "never", cwd=folder)
    assert result.returncode == 2
    summary = shardlens("check", "library.py", cwd=folder).stdout
    return json.loads(result.stdout) | {"library": summary}


def only(entries, name):
    (entry,) = [entry for entry in entries if name in entry["targets"]]
    return entry


@pytest.mark.parametrize(
    ("kind", "name"),
    [("failures", name) for name in UNCHECKED] + [("diagnostics", name) for name in FAULTY],
)
def test_a_bad_script_gets_its_line_its_cause_and_a_way_out(output, kind, name):
    _, line, cause, way_out = (UNCHECKED | FAULTY)[name]
    found = only(output[kind], name)
    assert (found["file"], found["line"]) == (name, line)
    assert cause in found["message"]
    assert way_out in " ".join(found["help"])


def test_an_early_exit_shows_what_the_script_said(output):
    assert "no data" in " ".join(only(output["diagnostics"], "early.py")["notes"])


def test_a_missing_script_leaves_the_other_targets_checked(output):
    assert "gone.py does not exist" in only(output["failures"], "gone.py")["message"]
    incomplete = {target["name"] for target in output["targets"] if not target["complete"]}
    assert incomplete == {"gone.py", *UNCHECKED}


def test_a_file_that_runs_nothing_is_said_to(output):
    assert "no tensor operation ran" in output["library"]


@pytest.mark.parametrize("name", SAVED)
def test_a_script_reads_the_same_however_it_was_saved(output, name):
    found = only(output["diagnostics"], name)
    assert found["message"] == "ValueError: é"
    assert (found["line"], found["column"], found["end_column"]) == (3, 13, 35)


def test_a_script_that_never_ends_is_stopped(tmp_path):
    write_files(tmp_path, {"endless.py": "import time\ntime.sleep(3600)\n"})
    result = shardlens("check", "endless.py", "--timeout", "1", cwd=tmp_path)
    assert result.returncode == 2
    assert " 1 s" in result.stderr
    assert "`timeout`" in result.stderr


@pytest.mark.parametrize(
    ("installed", "cause"),
    [
        ({}, "torch is not installed"),
        ({"torch/__init__.py": "__version__ = '2.9.1+cu128'"}, "needs 2.10 or newer"),
        ({"torch/__init__.py": "raise OSError('libcudart.so')"}, "libcudart.so"),
        ({"old.pth": "import sys; sys.version_info = (3, 10, 4)\n"}, "needs 3.11 or newer"),
    ],
)
def test_an_unfit_interpreter_is_named_once_for_all_targets(installed, cause, tmp_path):
    environment = tmp_path / "environment"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    write_files(Path(sysconfig.get_path("purelib", "venv", {"base": environment})), installed)
    write_files(tmp_path, {"a.py": "", "b.py": ""})
    result = shardlens("check", "a.py", "b.py", "--python", environment, cwd=tmp_path)
    assert result.returncode == 2
    assert result.stderr.count(cause) == 1, result.stderr
    assert "--python" in result.stderr
