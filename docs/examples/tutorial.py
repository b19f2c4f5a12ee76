"""Residual MLPs under FSDP2 and tensor parallelism. docs/tutorial.md finds its one bug."""

import argparse

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

parser = argparse.ArgumentParser()
parser.add_argument("--width", type=int, default=16384)
parser.add_argument("--tokens", type=int, default=4096, help="for each GPU")
parser.add_argument("--tp", type=int, default=2)
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(args.width, 4 * args.width, bias=False)
        self.down = nn.Linear(4 * args.width, args.width, bias=False)
        self.gain = nn.Parameter(torch.ones(8))

    def forward(self, x):
        hidden = F.silu(self.up(x))
        gain = self.gain.to_local()
        scaled = hidden.to_local() * gain.mean()  # As a hand-written kernel would.
        return x + self.down(DTensor.from_local(scaled, hidden.device_mesh, [Shard(1)]))


dist.init_process_group("nccl")
shape = (dist.get_world_size() // args.tp, args.tp)
mesh = init_device_mesh("cuda", shape, mesh_dim_names=("dp", "tp"))
torch.manual_seed(0)
model = nn.Sequential()
for _ in range(4):
    with torch.device("cuda"):
        block = Block()
    block.gain = nn.Parameter(distribute_tensor(block.gain, mesh["tp"], [Replicate()]))
    plan = {"up": ColwiseParallel(use_local_output=False), "down": RowwiseParallel()}
    parallelize_module(block, mesh["tp"], plan)
    model.append(
        fully_shard(block, mesh=mesh["dp"], mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    )
fully_shard(model, mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

torch.manual_seed(mesh["dp"].get_local_rank())
for _ in range(1000):
    batch = torch.randn(args.tokens * args.tp, args.width, device="cuda")
    model(batch).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
