"""A rank finds the variables of its launcher, and no others."""

import pytest

from support.program import check_targets, shardlens, write_files
from support.traffic import WITHOUT_DYNAMO, assert_clean, traffic

JOINING = """
import os
import torch
import torch.distributed as dist
rank, size = int(os.environ["{rank}"]), int(os.environ["{size}"])
dist.init_process_group("gloo", rank=rank, world_size=size)
assert dist.get_rank() == rank
dist.all_reduce(torch.ones(4))
"""
SLURM = JOINING.format(rank="SLURM_PROCID", size="SLURM_NTASKS")
SCRIPTS = {
    "slurm.py": SLURM,
    "slurm_hosts.py": SLURM
    + """
import subprocess
env = os.environ
assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "OMPI_COMM_WORLD_RANK"} & set(env)
assert (env["SLURM_NODEID"], env["SLURM_LOCALID"]) == (str(rank // 4), str(rank % 4))
assert (env["SLURM_NNODES"], env["SLURM_TASKS_PER_NODE"]) == ("3", "4(x2),2")
assert env["SLURM_JOB_NODELIST"] == "localhost,node[1-2]"
hosts = subprocess.check_output(["scontrol", "show", "hostnames", env["SLURM_JOB_NODELIST"]])
assert hosts.decode().split() == ["localhost", "node1", "node2"]
assert env["SLURMD_NODENAME"] == hosts.decode().split()[rank // 4]
assert torch.cuda.device_count() == 4 and env["MASTER_PORT"] == "1234"
""",
    "mpi.py": JOINING.format(rank="OMPI_COMM_WORLD_RANK", size="OMPI_COMM_WORLD_SIZE")
    + """
env = os.environ
assert not {"RANK", "WORLD_SIZE", "LOCAL_RANK", "SLURM_PROCID", "SLURM_JOB_ID"} & set(env)
assert env["PMIX_RANK"] == str(rank) and env["MASTER_ADDR"] == "localhost"
assert env["OMPI_COMM_WORLD_LOCAL_RANK"] == env["OMPI_COMM_WORLD_NODE_RANK"] == str(rank % 8)
assert env["OMPI_COMM_WORLD_LOCAL_SIZE"] == ("8" if rank < 8 else "2")
""",
}
HOSTS_OF_FOUR = {"SLURM_NTASKS_PER_NODE": "4", "MASTER_PORT": "1234"}
TARGETS = {
    "slurm.py": {"world-size": 2, "launcher": "srun"},
    "slurm_hosts.py": {"world-size": 10, "launcher": "srun", "env": HOSTS_OF_FOUR},
    "mpi.py": {"world-size": 10, "launcher": "mpirun"},
    "under_torchrun": {"world-size": 2, "script": "slurm.py"},
}
INHERITED = {"RANK": "0", "SLURM_PROCID": "0", "SLURM_JOB_ID": "7", "OMPI_COMM_WORLD_RANK": "0"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("launchers")


@pytest.fixture(scope="module")
def checked(folder):
    write_files(folder, SCRIPTS)
    targets = {name: keys | WITHOUT_DYNAMO for name, keys in TARGETS.items()}
    return check_targets(folder, targets, env=INHERITED)


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_script_finds_the_variables_of_its_launcher(checked, name):
    assert_clean(checked[name])
    assert sum(traffic(checked[name]).values()) == 1


def test_torchrun_gives_no_variables_of_slurm(checked):
    (error,) = checked["under_torchrun"].problems
    assert (error["rule"], error["line"]) == ("runtime-error", 4)
    assert "KeyError" in error["message"] and "SLURM_PROCID" in error["message"]


def test_the_option_overrules_the_target_and_is_not_answered_from_its_cache(checked, folder):
    result = shardlens("check", "slurm.py", "--launcher", "mpirun", cwd=folder, env=INHERITED)
    assert result.returncode == 1 and "KeyError" in result.stdout


def test_validation_starts_its_ranks_the_same_way(tmp_path):
    model = """
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
assert "RANK" not in os.environ
torch.manual_seed(0)
style = ColwiseParallel(output_layouts=Replicate())
model = parallelize_module(torch.nn.Linear(8, 8), init_device_mesh("cpu", (size,)), style)
model(torch.randn(4, 8)).square().mean().backward()
"""
    write_files(tmp_path, {"train.py": SLURM + model})
    arguments = ("train.py", "--world-size", 2, "--launcher", "srun")
    result = shardlens("validate", *arguments, cwd=tmp_path)
    assert result.returncode == 0 and "passed" in result.stdout, result.stdout + result.stderr


def test_an_unknown_launcher_gets_the_choices(tmp_path):
    result = shardlens("check", "train.py", "--launcher", "slurm", cwd=tmp_path)
    assert result.returncode == 2
    assert all(name in result.stderr for name in ("torchrun", "srun", "mpirun"))
