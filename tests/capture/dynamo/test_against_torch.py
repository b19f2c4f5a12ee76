"""What shardlens replaces of torch and Python neither adds a graph break nor hides one."""

import json
import os
import subprocess
import sys

import pytest

from support.trace import Trace

pytestmark = pytest.mark.compat

# Each is compiled alone. All of them run on torch's own fake group, without a GPU.
STATEMENTS = """
y = y * int(os.environ.get("FACTOR", "2"))
y = y * int(os.getenv("FACTOR", "2"))
y = y * int(os.environ["RANK"])
y = y * ("DEBUG" in os.environ)
y = y * len([name for name in os.environ if name == "RANK"])
os.environ["SEEN"] = "1"
y = y * os.path.exists("nothing")
y = y * len(os.listdir("."))
os.makedirs(".", exist_ok=True)
y = y * len(dist.get_backend()) * len(dist.get_backend(group))
y = y * len(dist.get_backend_config())
y = y * len(dist.get_backend_config(group))
torch.Stream(DEVICE)
y = y * random.random()
torch.manual_seed(3)
y = F.dropout(y) + torch.rand(4, device=DEVICE)
y = y * dist.get_rank(group) * dist.get_world_size()
y = y * dist.is_nccl_available()
y = y * mesh.size() * mesh.get_local_rank()
y = y * len(mesh.device_type)
dist.all_reduce(y, group=group)
dist.barrier()
dist.batch_isend_irecv([dist.P2POp(dist.isend, y, 1)])
y = DTensor.from_local(y, mesh, [Shard(0)]).full_tensor()
y = y.to(DEVICE).to(torch.bfloat16).type_as(x).cpu()
y = y + y.new_tensor([1.0]) + torch.tensor(2.0, device=DEVICE)
y = y * y.is_cuda * y.get_device()
with torch.device(DEVICE): y = y + torch.ones(4)
with torch.autocast(DEVICE, torch.bfloat16): y = y @ y
y = y * y.sum().item()
y = y * torch.cuda.is_available() * torch.cuda.is_initialized()
y = y * torch.cuda.device_count()
y = y * torch.cuda.is_bf16_supported()
""".strip().splitlines()

SCRIPT = """\
import json, os, random, sys
import torch, torch.distributed as dist, torch.nn.functional as F
from torch._dynamo.utils import counters
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard
DEVICE = sys.argv[1]
if DEVICE == "cpu":
    from torch.testing._internal.distributed.fake_pg import FakeStore
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
mesh = init_device_mesh(DEVICE, (2,))
group = mesh.get_group()
{functions}
found = []
for number in range({count}):
    counters.clear()
    torch.compile(globals()[f"case_{{number}}"], backend="eager")(torch.ones(4, device=DEVICE))
    breaks = sorted(reason.strip().splitlines()[0] for reason in counters["graph_break"])
    found.append([breaks, counters["frames"]["ok"] < counters["frames"]["total"]])
print("\\nfound", json.dumps(found))
"""


def script_of(statements):
    function = "def case_{}(x):\n    y = x + 1\n    {}\n    return y * 2\n"
    functions = "".join(function.format(*each) for each in enumerate(statements))
    return SCRIPT.format(functions=functions, count=len(statements))


def breaks_and_skips(statements, output):
    found = json.loads(output.rpartition("\nfound ")[2].splitlines()[0])
    return dict(zip(statements, found, strict=True))


def test_the_breaks_are_those_of_torch_alone(torch_worker, tmp_path):
    outcome = torch_worker.run(
        tmp_path, script_of(STATEMENTS), job="dynamo", world_size=2, args=["cuda"]
    )
    outcome.assert_finished()
    alone = subprocess.run(
        [sys.executable, tmp_path / "train.py", "cpu"],
        env=os.environ | {"RANK": "0", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=True,
    )
    expected = breaks_and_skips(STATEMENTS, alone.stdout)
    assert breaks_and_skips(STATEMENTS, outcome.output) == expected
    trace = Trace(outcome.records)
    reported = {trace.stack_of(fact)[1] for fact in trace.facts("graph_break")}
    assert reported == {f"case_{n}" for n, each in enumerate(STATEMENTS) if any(expected[each])}


def test_streams_and_events_break_no_graph(torch_worker, tmp_path):
    """By Dynamo's source: without a GPU, torch alone cannot trace these."""
    statements = [
        "torch.cuda.current_stream().wait_stream(torch.cuda.Stream())",
        "with torch.cuda.stream(torch.cuda.current_stream()): y = y + 1",
        "torch.cuda.Event(enable_timing=True).record()",
        "with torch.Stream(): y = y + 1",
        "torch.Stream().wait_event(torch.Event())",
        "torch.Event().record()",
        "y.record_stream(torch.cuda.current_stream())",
        "y = y * torch.cuda.get_device_capability()[0]",
    ]
    outcome = torch_worker.run(
        tmp_path, script_of(statements), job="dynamo", world_size=2, args=["cuda"]
    )
    outcome.assert_finished()
    assert breaks_and_skips(statements, outcome.output) == {
        each: [[], False] for each in statements
    }


def test_compiled_code_is_told_the_backend_of_its_group(torch_worker, tmp_path):
    script = """\
import torch, torch.distributed as dist
dist.init_process_group("nccl")
@torch.compile(backend="eager")
def backend_of(x, group):
    return x + 1, dist.get_backend(group)
groups = (None, dist.new_group(backend="gloo"), dist.new_group())
print("told", *(backend_of(torch.ones(1), group)[1] for group in groups))
"""
    outcome = torch_worker.run(tmp_path, script, job="dynamo", world_size=2)
    outcome.assert_finished()
    assert "told nccl gloo nccl" in outcome.output
