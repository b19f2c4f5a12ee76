"""What the programs import: torch's names, a process group and one seed for all ranks."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import (
    DTensor,
    Partial,
    Replicate,
    Shard,
    distribute_module,
    distribute_tensor,
)
from torch.distributed.tensor.experimental import implicit_replication, local_map
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


def line(name):
    return init_device_mesh("cpu", (world,), mesh_dim_names=(name,))


def grid():
    return init_device_mesh("cpu", (2, world // 2), mesh_dim_names=("dp", "tp"))


def mlp():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))


def parallel_mlp(mesh):
    return parallelize_module(mlp(), mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})


def sharded(mesh, dim, *shape):
    return distribute_tensor(torch.randn(shape), mesh, [Shard(dim)])


def replicated(mesh, *shape):
    return distribute_tensor(torch.randn(shape), mesh, [Replicate()] * mesh.ndim)


def step(*parameters):
    torch.optim.SGD(parameters, lr=0.1, foreach=False).step()
