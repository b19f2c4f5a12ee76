"""Work that tracers cannot see into breaks no graph, and goes missing from none."""

import pytest

from support.program import check_targets, shardlens, write_files

pytestmark = pytest.mark.compat

MODEL = """
import sys, torch, torch.distributed as dist, triton, triton.language as tl
dist.init_process_group("nccl")

@triton.jit
def double(source, target, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(target + offsets, 2 * tl.load(source + offsets))

class Model(torch.nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        other = torch.empty(x.shape, device=x.device)
        if "kernel" in sys.argv and x.is_cuda:
            double[(triton.cdiv(x.numel(), 16),)](x, other, block=16)
        elif dist.get_rank() == 0:
            dist.recv(other, 1)
        else:
            dist.send(other, 0)
        return x * other

torch.compile(Model(8, 8).cuda())(torch.ones(4, 8, device="cuda")).sum().backward()
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("opaque")
    write_files(folder, {"model.py": MODEL})
    keys = {"script": "model.py", "world-size": 2}
    return folder, check_targets(folder, {n: keys | {"args": [n]} for n in ("kernel", "message")})


def test_the_launch_of_a_kernel_is_no_graph_break(project):
    _, checked = project
    assert checked["kernel"].complete and checked["kernel"].diagnostics == []


def test_an_export_that_would_lose_a_write_gives_way_to_the_recording(project):
    done = shardlens("graph", cwd=project[0])
    assert done.stdout.count("# source: recorded") == 2, done.stdout + done.stderr
    assert "triton.double(" in done.stdout and "recv(" in done.stdout
