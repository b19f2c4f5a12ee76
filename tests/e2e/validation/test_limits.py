"""A validation that reaches no verdict says why, never looks clean, and leaves nothing behind."""

import contextlib
import json
import uuid
from pathlib import Path

import pytest

from support.backend import share_backend
from support.program import CASES, WORKLOADS, shardlens, write_files, write_targets
from support.variants import PRELUDE

SCRIPTS = {
    "dies.py": "import os\nos.kill(os.getpid(), 11) if rank else dist.barrier()",
    "sleeps.py": "import time\ntime.sleep(3600)",
    "raises_on_real_numbers.py": (
        "x = torch.full((1024, 1024), rank + 3.0).mean()\ndist.all_reduce(x)\nassert x != 7"
    ),
    "raises_on_one_rank.py": (
        "x = torch.tensor([rank])\nassert rank == 0\ndist.broadcast(x, 1)\n{}[int(x)]"
    ),
    "hangs_on_real_numbers.py": (
        "if torch.full((1024, 1024), rank).float().exp().mean() > 2:\n    dist.barrier()"
    ),
    "writes_behind_torch.py": (
        "import ctypes\nx = torch.ones(4) * 3\nctypes.memset(x.data_ptr(), 0, 16)\n"
        "DTensor.from_local(x, mesh, [Shard(0)]).sum()"
    ),
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """The process, its JSON, and a text that is in the environment of all that it started."""
    folder, mark = tmp_path_factory.mktemp("limits"), uuid.uuid4().hex
    write_files(folder, {name: PRELUDE + text for name, text in SCRIPTS.items()})
    targets = {name: {"world-size": 2} for name in SCRIPTS}
    targets["sleeps.py"]["timeout"] = 2
    targets["large"] = {"script": WORKLOADS / "decoder.py", "world-size": 8}
    targets["large"] |= {"validate-args": ["--size", "8b"], "memory-limit": "4 GiB"}
    targets["hangs"] = {"script": CASES / "save_on_main_rank.py", "world-size": 2}
    write_targets(folder, targets)
    share_backend()
    process = shardlens("validate", "--backend=gloo", "--format=json", cwd=folder, env={"M": mark})
    return process, json.loads(process.stdout), mark


def failure_of(outcome, name):
    (target,) = [target for target in outcome[1]["targets"] if target["name"] == name]
    assert target["validation"]["verdict"] == "not_validated" and not target["complete"]
    (failure,) = [failure for failure in outcome[1]["failures"] if name in failure["targets"]]
    return failure


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("dies.py", "the process of rank 1 died of SIGSEGV"),
        ("sleeps.py", "did not end within 2 s"),
        ("raises_on_real_numbers.py", "raises AssertionError at raises_on_real_numbers.py"),
        ("writes_behind_torch.py", "behind PyTorch's dispatcher"),
    ],
)
def test_the_failure_names_its_cause(name, cause, outcome):
    assert cause in failure_of(outcome, name)["message"]
    assert outcome[0].returncode == 2


def test_a_large_model_is_refused_with_an_estimate(outcome):
    failure = failure_of(outcome, "large")
    assert "needs at least" in failure["message"] and "4.0 GiB" in failure["message"]
    assert "`validate-args`" in failure["help"][0]


def test_ranks_that_would_hang_get_the_finding_of_check(outcome):
    (found,) = [found for found in outcome[1]["diagnostics"] if found["targets"] == ["hangs"]]
    assert found["rule"] == "collective-mismatch"


def test_a_hang_that_only_real_numbers_show_is_found_at_its_line(outcome):
    name = "hangs_on_real_numbers.py"
    (found,) = [found for found in outcome[1]["diagnostics"] if found["targets"] == [name]]
    assert (found["rule"], found["severity"]) == ("collective-mismatch", "error")
    assert found["line"] == len((PRELUDE + SCRIPTS[name]).splitlines())
    assert "rank 1 waits in barrier" in found["message"]


def test_the_rank_that_fails_first_is_blamed_and_not_those_that_it_leaves_waiting(outcome):
    (target,) = [each for each in outcome[1]["targets"] if each["name"] == "raises_on_one_rank.py"]
    assert "rank 1 raises AssertionError" in target["validation"]["summary"]


def test_no_process_is_left(outcome):
    for environment in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            assert outcome[2].encode() not in environment.read_bytes()


@pytest.mark.parametrize(
    "arguments", ["--backend=nccl --device=cpu", "--backend=gloo --cuda-graph"]
)
def test_options_that_contradict_each_other_are_refused(arguments):
    process = shardlens("validate", "clean_tp_mlp.py", *arguments.split(), cwd=CASES)
    assert process.returncode == 2 and "CPU" in process.stderr.upper()
