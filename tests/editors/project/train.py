import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

HIDDEN = 32


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, HIDDEN)
        self.down = nn.Linear(HIDDEN, 16)

    def forward(self, x):
        hidden = F.gelu(self.up(x))
        print("half way")
        return self.down(hidden)


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("tp",))
torch.manual_seed(0)
plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
model = torch.compile(parallelize_module(MLP(), mesh, plan), backend="aot_eager")
table = distribute_tensor(torch.ones(5, 4), mesh, [Shard(0)])
model(torch.randn(4, 16, requires_grad=True)).square().mean().backward()
dist.destroy_process_group()
