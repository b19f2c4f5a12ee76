"""Sizes, names and notes are those that a GPU cluster would give."""

import pytest

from support.program import check_targets, write_files
from support.traffic import WITHOUT_DYNAMO, assert_clean, traffic

PRELUDE = """\
import sys, torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, ones
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
"""
SCRIPTS = {
    "layers.py": """
mesh = init_device_mesh("cuda", (4,))
policy = CPUOffloadPolicy() if "--offload" in sys.argv else OffloadPolicy()
model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(32)))
for module in (*model, model):
    fully_shard(module, mesh=mesh, offload_policy=policy)
optimizer = torch.optim.AdamW(model.parameters())
model(torch.randn(4, 2048, device="cuda")).sum().backward()
optimizer.step()
""",
    "uneven.py": """
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
model = parallelize_module(nn.Linear(8, 258, bias=False), mesh["tp"], ColwiseParallel())
fully_shard(model, mesh=mesh["dp"])
assert model.weight.to_local().shape[0] in (64, 65)
""",
    "chunks.py": """
world = init_device_mesh("cuda", (4,), mesh_dim_names=("world",))
torch.distributed.barrier()
mesh = world._unflatten(0, (1, 4), ("dp", "tp"))["tp"]
hidden = ones(32, 32, device_mesh=mesh, placements=[Shard(1)], requires_grad=True)
sum(chunk.full_tensor().sum() for chunk in hidden.tensor_split(4)).backward()
""",
    "adversaries.py": """
torch.distributed.init_process_group("nccl")
models = [nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda()) for _ in range(2)]
critic, maker, idle = (torch.optim.Adam(model.parameters()) for model in (*models, models[0]))
while True:
    models[0](torch.ones(8, device="cuda")).sum().backward()
    critic.step()
    models[1](torch.ones(8, device="cuda")).sum().backward()
    maker.step()
""",
    "evaluated.py": """
mesh = init_device_mesh("cuda", (4,))
model = fully_shard(nn.Linear(8, 8), mesh=mesh, reshard_after_forward=True)
optimizer = torch.optim.SGD(model.parameters())
for step in range(100):
    model(torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
with torch.no_grad():
    model(torch.ones(8, device="cuda"))
""",
    "refusing.py": """
torch.distributed.init_process_group("nccl")
model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8).cuda())
raise ValueError("8 is too few")
""",
    "unnamed.py": """
torch.distributed.init_process_group("nccl")
fully_shard(nn.Linear(8, 6, bias=False).cuda())
""",
    "unused.py": """
torch.distributed.init_process_group("nccl")
model = nn.Linear(8, 8)
model.spare = nn.Parameter(torch.ones(8))
model = nn.parallel.DistributedDataParallel(model.cuda(), find_unused_parameters=len(sys.argv) > 1)
optimizer = torch.optim.SGD(model.parameters())
for step in range(100):
    model(torch.ones(8, device="cuda")).sum().backward()
    optimizer.step()
""",
    "initialised.py": """
mesh = init_device_mesh("cuda", (4,))
with torch.no_grad():
    weight = ones(2048, 2048, device_mesh=mesh, placements=[Shard(0)])
    nn.Identity().apply(lambda _: weight.copy_(weight.softmax(0)))
""",
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accounting")
    write_files(folder, {name: PRELUDE + text for name, text in SCRIPTS.items()})
    targets = {name: {} for name in SCRIPTS}
    targets["offloaded"] = {"script": "layers.py", "args": ["--offload"]}
    targets["three_rounds"] = {"script": "adversaries.py", "steps": 3}
    targets["sought"] = {"script": "unused.py", "args": ["--find-unused"]}
    keys = {"world-size": 4, **WITHOUT_DYNAMO}
    return check_targets(folder, {name: own | keys for name, own in targets.items()})


def test_what_fsdp_offloads_takes_no_gpu_memory(checked):
    shards = 32 * 2048 * 2048 * 4 // 4
    assert checked["layers.py"].target["peak_memory"] > 4 * shards
    assert checked["offloaded"].target["peak_memory"] < shards


def test_each_axis_divides_what_the_one_before_it_left(checked):
    (note,) = checked["uneven.py"].diagnostics
    assert note["label"] == "2 shards of size 65, 2 of size 64"


def test_the_parts_of_a_tensor_are_not_gathered_again(checked):
    assert checked["chunks.py"].diagnostics == []


def test_an_axis_of_all_ranks_keeps_its_name(checked):
    assert traffic(checked["chunks.py"]) == {"setup world barrier": 1, "forward tp all_gather": 4}


@pytest.mark.parametrize(("name", "steps"), [("adversaries.py", 1), ("three_rounds", 3)])
def test_optimizers_that_take_turns_share_a_step(checked, name, steps):
    assert checked[name].target["steps"] == steps
    assert traffic(checked[name])["backward world all_reduce"] == 2 * steps


def test_an_unnamed_axis_of_all_ranks_is_called_as_its_group_is(checked):
    (note,) = checked["unnamed.py"].diagnostics
    assert note["message"].endswith("does not divide over world=4")


def test_what_ddp_reads_for_itself_excuses_no_error(checked):
    assert checked["refusing.py"].lines_of("runtime-error")


def test_an_evaluation_is_no_part_of_the_step(checked):
    rows = [row for row in checked["evaluated.py"].collectives if row["phase"] == "forward"]
    assert [(row["kind"], row["after_loop"]) for row in rows] == [
        ("all_gather", False),
        ("all_gather", True),
    ]


def test_ddp_fails_in_the_step_after_a_parameter_went_unused(checked):
    (error,) = checked["unused.py"].problems
    assert "Expected to have finished reduction" in error["message"]
    assert_clean(checked["sought"])
    assert checked["sought"].target["steps"] == 1


def test_a_large_gather_during_set_up_is_a_note(checked):
    assert_clean(checked["initialised.py"])
    assert checked["initialised.py"].lines_of("implicit-collective")
