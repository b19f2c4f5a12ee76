"""Which ranks of a large world `check` runs."""

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.program import check_targets, write_files

SET_UP = """
import torch, torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, ones
mesh = init_device_mesh("cuda", (dist_size // 4, 4), mesh_dim_names=("dp", "tp"))
rank = dist.get_rank()
model = torch.nn.Linear(4, 4).cuda()
weight = ones(1024, 1024, device_mesh=mesh["tp"], placements=[Shard(0)])
model(torch.ones(4, device="cuda")).sum().backward()
"""
AFTER_THE_STEP = {
    "mesh.py": (4096, "weight.full_tensor()"),
    "late_group.py": (
        16,
        """
pair, _ = dist.new_subgroups_by_enumeration([[n, n ^ 5] for n in range(16) if n < n ^ 5])
if rank != 5:
    dist.all_reduce(weight.to_local(), group=pair)
""",
    ),
    "one_rank_more.py": (
        16,
        """
if rank == 3:
    weight.full_tensor()
count = torch.ones(1, device="cuda")
dist.all_reduce(count, group=mesh.get_group("tp"))
""",
    ),
}
WITHOUT_DTENSORS = """
import torch, torch.distributed as dist
dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank() % 8)
rank, pairs = dist.get_rank(), [[n, n ^ 5] for n in range(16) if n < n ^ 5]
{}
count = torch.ones(1, device="cuda")
torch.nn.Linear(1, 1).cuda()(count).backward()
{}
if rank != 5:
    {}
"""
NEW_PAIRS = "pair, _ = dist.new_subgroups_by_enumeration(pairs)"
IN_PAIRS = "dist.all_reduce(count, group=pair)"
AFTER_BACKWARD = {
    "used_late.py": (NEW_PAIRS, "", IN_PAIRS),
    "made_late.py": ("", NEW_PAIRS, IN_PAIRS),
    "message.py": ("", "", "rank == 0 and dist.recv(count, 5)"),
}
# Neither handler runs in a real job before the step has ended.
HANDLERS = """
import os, threading, torch, torch.distributed as dist
from torch.distributed.tensor import init_device_mesh, ones
mesh, done = init_device_mesh("cuda", (16,)), threading.Event()
prefetcher = threading.Thread(target=done.wait)
prefetcher.start()
try:
    {}
    count = torch.ones(1, device="cuda")
    torch.nn.Linear(1, 1).cuda()(count).backward()
    done.set()
except BaseException:
    {}
finally:
    prefetcher.join()
if dist.get_rank() != 15:
    dist.all_reduce(count)
"""
WITH_HANDLERS = {
    "waits.py": ("pass", "raise"),
    "waits_with_dtensors.py": ("ones(16, device_mesh=mesh)", "raise"),
    "kills.py": ("pass", "os.kill(os.getpid(), 9)"),
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder, targets = tmp_path_factory.mktemp("ranks"), {}
    for name, (size, rest) in AFTER_THE_STEP.items():
        write_files(folder, {name: SET_UP.replace("dist_size", str(size)) + rest})
        targets[name] = {"world-size": size, "rules": NO_DYNAMO}
    for name, parts in AFTER_BACKWARD.items():
        write_files(folder, {name: WITHOUT_DTENSORS.format(*parts)})
        targets[name] = {"world-size": 16, "rules": NO_DYNAMO}
    for name, parts in WITH_HANDLERS.items():
        write_files(folder, {name: HANDLERS.format(*parts)})
        targets[name] = {"world-size": 16, "rules": NO_DYNAMO, "timeout": 60}
    return check_targets(folder, targets)


def test_the_ends_of_each_axis_run(checked):
    found = checked["mesh.py"]
    assert found.complete and not found.problems
    assert found.target["ranks"] == [0, 3, 4092, 4095]
    assert [row["kind"] for row in found.collectives] == ["all_gather"]


def test_a_group_that_is_made_after_the_meshes_counts_too(checked):
    assert 5 in checked["late_group.py"].target["ranks"]
    assert checked["late_group.py"].lines_of("collective-mismatch")


@pytest.mark.parametrize("name", AFTER_BACKWARD)
def test_a_peer_that_is_first_met_after_the_backward_pass_counts_too(checked, name):
    assert 5 in checked[name].target["ranks"]
    assert checked[name].lines_of("collective-mismatch")


@pytest.mark.parametrize("name", WITH_HANDLERS)
def test_the_run_that_finds_the_groups_sets_off_no_handler(checked, name):
    assert checked[name].target["ranks"] == [0, 15]
    assert checked[name].lines_of("collective-mismatch") == [16]


def test_a_collective_without_numbers_is_still_matched(checked):
    assert [each["rule"] for each in checked["one_rank_more.py"].problems] == [
        "collective-mismatch"
    ]
