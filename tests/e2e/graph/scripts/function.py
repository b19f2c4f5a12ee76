"""A plain function of DTensors, with an op that Dynamo decomposes."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor


def gated(x, weight):
    product = x @ weight
    return F.glu(product).sum()


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("dp",))
x = distribute_tensor(torch.randn(8, 16), mesh, [Shard(0)])
weight = distribute_tensor(torch.randn(16, 16), mesh, [Replicate()]).requires_grad_()
gated(x, weight).backward()
dist.destroy_process_group()
