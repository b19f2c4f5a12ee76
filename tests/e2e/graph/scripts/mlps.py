"""Two column-then-row-parallel MLPs on the tp axis of a (2, 4) mesh."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.fx import traceback


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)
        self.down = nn.Linear(32, 16)

    def forward(self, x):
        hidden = self.up(x).relu()
        return self.down(hidden)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = MLP()
        self.second = MLP()

    def forward(self, x):
        with traceback.annotate({"stage": 0}):
            x = self.first(x)
        return self.second(x)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, 4), mesh_dim_names=("dp", "tp"))
model = Model()
parallelize_module(model, mesh["tp"], {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})
model(torch.randn(8, 16)).sum().backward()
dist.destroy_process_group()
