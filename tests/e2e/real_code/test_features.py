"""Correct scripts that use much of torch run to their end, with no false alarm."""

from pathlib import Path

import pytest

from support.program import check_targets, shardlens, write_targets
from support.traffic import WITHOUT_DYNAMO, assert_clean, traffic

pytestmark = pytest.mark.compat

SCRIPTS = Path(__file__).with_name("scripts")


def target(script, world_size, *args):
    keys = {"script": SCRIPTS / script, "world-size": world_size, "args": list(map(str, args))}
    return keys | WITHOUT_DYNAMO


# For each target, collectives of rank 0 that show that the feature was simulated.
USUAL = {
    "cuda_tools": (target("cuda_tools.py", 2), {"backward world all_reduce": 2}),
    "ddp": (
        target("ddp_amp.py", 2),
        {"forward world all_gather": 2, "backward world all_reduce": 3},
    ),
    "experts": (
        target("experts.py", 2, 4096, 512),
        {"forward world all_to_all": 3, "backward world all_to_all": 2},
    ),
    "flex": (
        target("flex.py", 2, 128, 64),
        {"forward tp all_reduce": 4, "backward tp all_reduce": 1},
    ),
    "hsdp": (
        target("hsdp_checkpoint.py", 4, 512),
        {"backward shard reduce_scatter": 3, "backward replicate all_reduce": 3},
    ),
    "objects": (target("objects.py", 3), {"forward world all_reduce": 3}),
    "pipeline": (
        target("pipeline.py", 4, "1F1B"),
        {"forward pp send": 4, "backward pp recv": 4, "backward dp reduce_scatter": 1},
    ),
    "ring": (target("ring_attention.py", 4, 64), {"backward cp all_to_all": 4}),
    "spawn": (target("spawned.py", 2), {"backward world reduce_scatter": 1}),
    "processes": (target("spawned.py", 2, "--processes"), {"backward world reduce_scatter": 1}),
    "triton": (target("triton_ops.py", 2), {"forward tp all_reduce": 1}),
}
FURTHER = {
    "small_experts": target("experts.py", 2, 16, 32),
    "large_flex": target("flex.py", 2, 2048, 1024),
    "offload": target("hsdp_checkpoint.py", 4, 16, "--offload"),
    "long_ring": target("ring_attention.py", 4, 65536),
    "three_stages": target("pipeline.py", 6, "GPipe"),
    "interleaved": target("pipeline.py", 4, "Interleaved1F1B"),
    "zero_bubble": target("pipeline.py", 4, "InterleavedZeroBubble"),
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    targets = {name: keys for name, (keys, _) in USUAL.items()}
    return check_targets(tmp_path_factory.mktemp("features"), targets)


@pytest.mark.parametrize("name", USUAL)
def test_a_script_is_clean_and_communicates_as_it_should(name, checked):
    assert_clean(checked[name])
    assert traffic(checked[name]).items() >= USUAL[name][1].items()


def test_ring_attention_is_asked_for(checked):
    assert not any(row["implicit"] for row in checked["ring"].collectives)


def test_each_stage_of_a_pipeline_has_its_own_graph(tmp_path):
    write_targets(tmp_path, {"pp": target("pipeline.py", 4, "Interleaved1F1B", "--whole")})

    def graph(*options):
        done = shardlens("graph", "--rank", 2, *options, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    both = graph()
    assert "source: recorded" in both and "region stage=1:" in both and "region stage=3:" in both
    inner, last = (graph("--model", f"stage{index}") for index in (1, 3))
    assert "exported" in inner and "tangent output.grad: f32[2, 16, 32]" in inner
    assert "exported" in last and "tangent output.grad: f32[2, 16, 100]" in last


@pytest.mark.slow
def test_more_sizes_and_schedules_and_dynamo(tmp_path):
    targets = {name: keys for name, (keys, _) in USUAL.items()} | FURTHER
    with_dynamo = {name: keys | {"rules": {}} for name, keys in targets.items()}
    for checked in check_targets(tmp_path, with_dynamo).values():
        assert_clean(checked)
