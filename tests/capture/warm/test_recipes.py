"""An op that goes past DTensor must leave what DTensor would have."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from support.program import WORKLOADS, environment
from support.worker import CAPTURE

pytestmark = pytest.mark.compat

# It prints the script's output, the records, and how many ops DTensor was given.
TWICE = """
import gc, json, os, sys
from shardlens.worker.warm_up import warm_up
warm_up()
gc.disable()
from shardlens import jobs
from shardlens.record.recipes import Recipes
from shardlens.record.recorder import Recorder
from shardlens.request import Request

if os.fork():
    os.wait()
    print("=====")
    Recipes.applies_to = lambda *_: False
records, given, descend = [], [], Recorder.descend
Recorder.descend = lambda *args: given.append(1) or descend(*args)
script, *args = sys.argv[1:]
jobs.run(Request(script=script, args=args, world_size=4, rank=3), records.extend)
print(*map(json.dumps, records), len(given), sep="\\n", flush=True)
os._exit(0)
"""


def assert_same_without_recipes(*command):
    printed = subprocess.check_output(
        [sys.executable, "-c", TWICE, *map(str, command)],
        env=environment(PYTHONPATH=str(CAPTURE), CUDA_VISIBLE_DEVICES=""),
        text=True,
    )
    (*found, few), (*expected, many) = (part.splitlines() for part in printed.split("=====\n"))
    assert json.loads(expected[-1]) == ["end", "finished"]
    assert found == expected
    assert int(few) < 0.8 * int(many)


def test_the_decoder_leaves_the_same_records():
    assert_same_without_recipes(WORKLOADS / "decoder.py", "--tp", 2, "--steps", 2)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 9))]
)
def test_random_ops_leave_the_same_records_and_tensors(seed):
    assert_same_without_recipes(Path(__file__).with_name("repeated_ops.py"), seed)


def test_an_op_that_torch_takes_apart_follows_the_strides_of_each_shard(record):
    trace = record(
        """
        with torch.inference_mode():
            sharded = distribute_tensor(torch.ones(4, 8), mesh, [Shard(1)])
            whole = distribute_tensor(torch.ones(4, 8), mesh, [Replicate()])
            first = (sharded.t().redistribute(mesh, [Replicate()]) * 2).reshape(-1)
            second = (whole.t() * 2).reshape(-1)
    """
    )
    trace.assert_finished()
    assert trace.held("first") == trace.held("second") == {"f32[32] R"}


def test_a_rule_that_is_registered_later_applies_from_then_on(record):
    trace = record(
        """
        from torch.distributed.tensor import debug
        from torch.distributed.tensor.experimental import register_sharding
        x = distribute_tensor(torch.ones(8), mesh, [Shard(0)])
        before = x.sin()
        tables = vars(DTensor._op_dispatcher.sharding_propagator)
        tables.get("op_single_dim_strategy_funcs", dict()).pop(torch.ops.aten.sin.default, None)
        register_sharding(torch.ops.aten.sin.default)(lambda _: [([Replicate()], [Replicate()])])
        debug._clear_fast_path_sharding_prop_cache()
        debug._clear_python_sharding_prop_cache()
        after = x.sin()
    """
    )
    assert (trace.held("before"), trace.held("after")) == ({"f32[8] S(0)"}, {"f32[8] R"})
