"""The interpreter against PyTorch itself, the oracles against broken graphs, and the build."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.backend import LIBRARIES
from support.program import REPOSITORY, environment

HERE = Path(__file__).parent


def experiment(*arguments):
    command = [sys.executable, HERE / "experiments.py", LIBRARIES, *arguments]
    output = subprocess.check_output(command, env=environment(PYTHONPATH=REPOSITORY / "capture"))
    return json.loads(output.splitlines()[-1])


def test_every_mutation_of_every_collective_is_caught():
    found = experiment("mutations")
    assert found.pop("nothing") == [None]
    assert len(found) == 4 and all(oracles and all(oracles) for oracles in found.values()), found


@pytest.mark.slow
def test_the_interpreter_agrees_with_torchrun_and_with_the_compiled_joint_graph(tmp_path):
    options = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
    subprocess.run([*torchrun, HERE / "joint_mlp.py", tmp_path], check=True, timeout=600)
    found = experiment("agreement", tmp_path)
    assert list(found) == ["the recorded graph", "the joint graph", "the partitioned graph"]
    assert all(len(errors) == 10 and max(errors) < 1e-6 for errors in found.values()), found


@pytest.fixture
def build():
    from shardlens.jobs.validate import build

    return build


def test_without_a_compiler_the_message_says_what_to_install(build, monkeypatch, tmp_path):
    monkeypatch.delenv("CXX", raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(build.Limit, match=r"needs a C\+\+ compiler.*apt install g\+\+"):
        build.library(tmp_path, lambda: None)


def use_compiler(folder, monkeypatch, commands):
    (folder / "cxx").write_text(f'#!/bin/sh\nwhile [ "$1" != -o ]; do shift; done\n{commands}\n')
    (folder / "cxx").chmod(0o755)
    monkeypatch.setenv("CXX", str(folder / "cxx"))


def test_concurrent_first_uses_compile_once(build, monkeypatch, tmp_path):
    use_compiler(tmp_path, monkeypatch, f'echo >>"{tmp_path}/runs"; sleep 0.2; echo library >"$2"')
    with ThreadPoolExecutor(4) as pool:
        paths = set(pool.map(lambda _: build.library(tmp_path / "cache", lambda: None), range(4)))
    assert [path.read_text() for path in paths] == ["library\n"]
    assert (tmp_path / "runs").read_text() == "\n"


def test_a_failed_build_names_the_error_and_leaves_no_library(build, monkeypatch, tmp_path):
    use_compiler(tmp_path, monkeypatch, 'echo half >"$2"; echo "a.cpp: error: no" >&2; exit 1')
    with pytest.raises(build.Limit, match=r"a\.cpp: error: no"):
        build.library(tmp_path / "cache", lambda: None)
    assert [path.suffix for path in (tmp_path / "cache").iterdir()] == [".lock"]
