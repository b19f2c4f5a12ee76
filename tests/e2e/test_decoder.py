"""The whole program on a real training script: FSDP2 with tensor parallelism, written for CUDA."""

import shutil
from collections import Counter

import pytest

from support.program import WORKLOADS, check_targets, write_files
from support.worker import snapshot

# What a run may take, in place of a measurement after the fact.
LARGE = {"world-size": 64, "args": ["--size", "8b", "--tp", "8"], "memory-limit": "1 GB"}


def collectives_of(layers):
    """As counted on real Gloo ranks for two layers."""
    return {
        ("forward", "tp", "all_gather"): 2 * layers + 2,
        ("forward", "tp", "reduce_scatter"): 2 * layers + 1,
        ("forward", "dp", "all_gather"): layers + 1,
        ("backward", "tp", "all_gather"): 2 * layers + 1,
        ("backward", "tp", "reduce_scatter"): 2 * layers + 1,
        ("backward", "tp", "all_reduce"): 2 * layers + 1,
        ("backward", "dp", "all_gather"): layers,
        ("backward", "dp", "reduce_scatter"): layers + 1,
    }


@pytest.mark.parametrize(
    ("keys", "layers", "total"),
    [
        pytest.param({"world-size": 8}, 2, 34, marks=pytest.mark.compat, id="tiny"),
        pytest.param(LARGE, 32, 424, id="8b"),
    ],
)
def test_the_collectives_are_those_of_a_cluster(tmp_path, keys, layers, total):
    shutil.copy(WORKLOADS / "decoder.py", tmp_path)
    checked = check_targets(tmp_path, {"decoder.py": keys})["decoder.py"]
    assert checked.complete and not checked.problems
    counts = Counter()
    for row in checked.collectives:
        if row["phase"] != "setup":
            counts[row["phase"], row["axis"], row["kind"]] += row["count"]
    assert counts == collectives_of(layers) and counts.total() == total


def test_a_script_that_saves_removes_and_starts_programs_changes_nothing(tmp_path):
    script = """
        import shutil, subprocess, sys, torch
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.tensor import Shard, distribute_tensor
        torch.save(torch.zeros(2), "checkpoint.pt")
        shutil.rmtree("logs")
        subprocess.run([sys.executable, "-c", "open('checkpoint.pt', 'w')"], check=True)
        distribute_tensor(torch.ones(8), init_device_mesh("cuda", (2,)), [Shard(0)]).full_tensor()
    """
    project = tmp_path / "project"
    write_files(project, {"train.py": script, "checkpoint.pt": "weights", "logs/1.txt": "loss"})
    before = snapshot(project)
    target = {"script": "project/train.py", "cwd": "project", "world-size": 2}
    checked = check_targets(tmp_path, {"train": target})["train"]
    assert snapshot(project) == before
    assert checked.complete and not checked.problems
    assert [row["line"] for row in checked.collectives if row["kind"] == "all_gather"] == [7]
