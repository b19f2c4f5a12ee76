"""Data parallelism in the graph: each layer gathers its sharded weights, as SimpleFSDP does."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Shard, distribute_tensor


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(distribute_tensor(torch.randn(16, 16), mesh, [Shard(0)]))

    def forward(self, x):
        weight = self.weight.full_tensor(grad_placements=[Partial("avg")])
        return (x @ weight).relu()


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("dp",))
model = nn.Sequential(*(Layer() for _ in range(4)))
model(torch.randn(8, 16)).sum().backward()
dist.destroy_process_group()
