import textwrap

import pytest

from support.trace import Trace
from support.worker import Worker

PRELUDE = """\
import torch, torch.distributed as dist, torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
mesh = init_device_mesh("cuda", (4,), mesh_dim_names=("tp",))
"""


@pytest.fixture(scope="session")
def torch_worker():
    with Worker() as worker:
        yield worker


@pytest.fixture
def record(torch_worker, tmp_path):
    """Runs a script on rank 0 of a `mesh` of four GPUs, and returns its trace."""

    def run(source, **fields):
        script = PRELUDE + textwrap.dedent(source)
        return Trace(torch_worker.run(tmp_path, script, world_size=4, **fields).records)

    return run
