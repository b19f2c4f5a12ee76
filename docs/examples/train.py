"""A tensor-parallel training script for four GPUs. It runs without an error, and has three faults.

shardlens check train.py --world-size 4
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

TOKENS, WIDTH, HIDDEN = 8192, 4096, 16384


class MLP(nn.Module):
    def __init__(self, mesh):
        super().__init__()
        self.up = nn.Linear(WIDTH, HIDDEN, bias=False)
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        self.gain = nn.Parameter(distribute_tensor(torch.ones(1), mesh, [Replicate()]))

    def forward(self, x):
        hidden = F.silu(self.up(x))
        self.strongest = hidden.detach().topk(8, dim=1).values  # For the logs.
        scaled = hidden.to_local() * self.gain.to_local()
        return self.down(DTensor.from_local(scaled, hidden.device_mesh, [Shard(1)]))


dist.init_process_group("nccl")
mesh = init_device_mesh("cuda", (dist.get_world_size(),), mesh_dim_names=("tp",))
torch.manual_seed(0)
model = MLP(mesh).cuda()
plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
parallelize_module(model, mesh, plan)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for _ in range(1000):
    batch = torch.randn(TOKENS, WIDTH, device="cuda")
    model(batch).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()

if dist.get_rank() == 0:
    torch.save(model.down.weight.full_tensor(), "down.pt")
dist.destroy_process_group()
