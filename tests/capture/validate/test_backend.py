"""The interpreter against PyTorch itself, the comparisons against broken graphs, and the build."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.backend import LIBRARIES, assert_passed, validate_targets, verdict_of
from support.program import CASES, REPOSITORY, environment, write_files

HERE = Path(__file__).parent
COLLECTIVES = {"all_gather": 1, "reduce_scatter": 1, "all_reduce": 3}
"""In a step of clean_fsdp2_tp.py."""
MUTATIONS = {
    "drop": list(COLLECTIVES),
    "sum_for_average": ["reduce_scatter", "all_reduce"],
    "swap_shards": ["all_gather", "reduce_scatter"],
    "wrong_group": list(COLLECTIVES),
}


def test_every_mutation_of_every_collective_is_caught(tmp_path):
    shutil.copy(HERE / "mutation.py", tmp_path)
    script = "import mutation\n" + (CASES / "clean_fsdp2_tp.py").read_text()
    write_files(tmp_path, {"a.py": script})
    mutations = [
        f"{mutation} {kind} {index}"
        for mutation, kinds in MUTATIONS.items()
        for kind in kinds
        for index in range(COLLECTIVES[kind])
    ]
    beyond = {f"drop {kind} {count}": count for kind, count in COLLECTIVES.items()}
    names = ["nothing all_gather 0", *mutations, *beyond]
    targets = {name: {"script": "a.py", "args": name.split()} for name in names}
    found = validate_targets(tmp_path, targets, "--world-size", 4)
    assert_passed(found["nothing all_gather 0"])
    for name, count in beyond.items():
        assert f"the program has {count} of them" in found[name].target["validation"]["summary"]
    assert {name: verdict_of(found[name]) for name in mutations} == dict.fromkeys(
        mutations, "failed"
    )


@pytest.mark.slow
def test_the_interpreter_agrees_with_torchrun_and_with_the_compiled_joint_graph(tmp_path):
    options = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options]
    subprocess.run([*torchrun, HERE / "joint_mlp.py", tmp_path], check=True, timeout=600)
    command = [sys.executable, HERE / "agreement.py", LIBRARIES, tmp_path]
    output = subprocess.check_output(command, env=environment(PYTHONPATH=REPOSITORY / "capture"))
    found = json.loads(output.splitlines()[-1])
    assert list(found) == ["the recorded graph", "the joint graph", "the partitioned graph"]
    assert all(len(errors) == 10 and max(errors) < 1e-6 for errors in found.values()), found


@pytest.fixture
def build():
    from shardlens.jobs.validate.backend import build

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
