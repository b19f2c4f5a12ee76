"""A product of two DTensors, with no module and no function around it."""

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (dist.get_world_size(),))
A = distribute_tensor(torch.randn(8, 128, requires_grad=True), mesh, [Shard(0)])
B = distribute_tensor(torch.randn(128, 128, requires_grad=True), mesh, [Replicate()])
(A @ B).sum().backward()
dist.destroy_process_group()
