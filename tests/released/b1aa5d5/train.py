"""Has each kind of entry that a baseline holds."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("dp",))
model = fully_shard(nn.Linear(64, 64, device="cuda"), mesh=mesh)


@torch.compile
def loss_of(outputs):
    print("computing the loss")
    return outputs.square().mean()


table = distribute_tensor(torch.ones(64, 64, device="cuda"), mesh, [Shard(0)])
loss = loss_of(model(torch.ones(8, 64, device="cuda")))
table.redistribute(placements=[Shard(1)])
loss.backward()
losses = [None, None]
dist.all_gather_object(losses, loss.item())
