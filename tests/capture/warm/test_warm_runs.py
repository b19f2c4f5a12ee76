"""What the worker keeps warm must never show in a result."""

import ast
import json
import subprocess
import sys

import pytest

from support.program import WORKLOADS, environment
from support.trace import Trace
from support.worker import CAPTURE

pytestmark = pytest.mark.compat

DECODER = (WORKLOADS / "decoder.py").read_text()
UNPREPARED = """
import json, sys
from shardlens import jobs
from shardlens.request import Request
records = []
jobs.run(Request(script=sys.argv[1], world_size=8, rank=5), records.extend)
print("\\n" + json.dumps(records))
"""


def test_a_warm_run_equals_one_with_no_shortcuts(torch_worker, tmp_path):
    def run(source, rank):
        return torch_worker.run(tmp_path, source, world_size=8, rank=rank).records

    # Decisions made for another rank, and for other sizes, are there to be misapplied.
    run(DECODER.replace(" 768,", " 1024,"), rank=0)
    first, second = run(DECODER, rank=5), run(DECODER, rank=5)
    assert first == second

    printed = subprocess.check_output(
        [sys.executable, "-c", UNPREPARED, tmp_path / "train.py"],
        env=environment(PYTHONPATH=str(CAPTURE), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1"),
    )
    warm, cold = Trace(second), Trace(json.loads(printed.splitlines()[-1]), checked=False)
    warm.assert_finished()
    assert warm.sightings() == cold.sightings()
    assert len(warm.collectives()) == 34
    # In set-up, a cold run also cuts out the shards of all other ranks.
    assert training_ops(warm) == training_ops(cold)


@pytest.mark.parametrize("rank", [0, 517, 1023])
def test_a_large_mesh_gets_the_groups_and_names_that_torch_gives(torch_worker, tmp_path, rank):
    source = """
        import torch.distributed as dist
        from torch.distributed.device_mesh import init_device_mesh
        mesh = init_device_mesh("cpu", (128, 8))
        groups = [mesh.get_group(0), mesh.get_group(1), dist.new_group([dist.get_rank()])]
        print([(int(group.group_name), dist.get_process_group_ranks(group)) for group in groups])
    """
    printed = torch_worker.run(tmp_path, source, world_size=1024, rank=rank).output
    row, column = divmod(rank, 8)
    # The world is group 0, and every rank counts the 8 and the 128 groups of the two axes.
    assert ast.literal_eval(printed) == [
        (1 + column, list(range(column, 1024, 8))),
        (9 + row, list(range(8 * row, 8 * row + 8))),
        (137, [rank]),
    ]


def test_a_rule_that_the_script_registers_is_not_remembered(record):
    source = """
        from torch.distributed.tensor.experimental import register_sharding
        if {replicate}:
            # A rule in this table would take precedence.
            tables = vars(DTensor._op_dispatcher.sharding_propagator)
            tables.get("op_single_dim_strategy_funcs", dict()).pop(torch.ops.aten.sin.default, None)
            @register_sharding(torch.ops.aten.sin.default)
            def rule(_):
                return [([Replicate()], [Replicate()])]
        y = distribute_tensor(torch.ones(8), mesh, [Shard(0)]).sin()
    """
    held = [record(source.format(replicate=choice)).held("y") for choice in (False, True, False)]
    assert held == [{"f32[8] S(0)"}, {"f32[8] R"}, {"f32[8] S(0)"}]


def training_ops(trace):
    return [op for op in trace.ops() if op.phase != "setup"]


def test_flex_attention_is_remembered_only_for_equal_calls(record):
    trace = record(
        """
        from torch.nn.attention.flex_attention import flex_attention
        def attend(length, bias):
            q = torch.ones(1, 2, length, 16, device="cuda", requires_grad=True)
            out = flex_attention(q, q, q, lambda score, b, h, i, j: score + bias[h])
            out.sum().backward()
        fixed = torch.ones(2, device="cuda")
        learned = torch.ones(2, device="cuda", requires_grad=True)
        for length, bias in ((128, fixed), (128, fixed), (256, fixed), (256, learned)):
            attend(length, bias)
        found = learned.grad
    """,
        steps=4,
    )
    trace.assert_finished()
    assert trace.held("out") == {"f32[1, 2, 128, 16]", "f32[1, 2, 256, 16]"}
    assert trace.held("found") == {"f32[2]"}
