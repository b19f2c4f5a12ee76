"""FSDP1 beside a DTensor that is cut 64 ways. At its end, the last rank hangs."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.tensor import Shard, distribute_tensor

dist.init_process_group("nccl")
mesh = init_device_mesh("cuda", (64,), mesh_dim_names=("dp",))
torch.manual_seed(0)
layers = nn.Sequential(nn.Linear(32, 16, bias=False), nn.Linear(16, 96, bias=False))
model = FullyShardedDataParallel(layers, device_id=0)
model(torch.ones(2, 32, device="cuda")).sum().backward()
table = nn.Embedding(640, 8, device="cuda")
table.weight = nn.Parameter(distribute_tensor(table.weight.data, mesh, [Shard(0)]))
if dist.get_rank() == 63:
    dist.all_reduce(torch.ones(1, device="cuda"))
dist.barrier()
