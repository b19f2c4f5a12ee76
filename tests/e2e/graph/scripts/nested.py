"""Nested and keyword inputs, a DTensor input, a buffer that changes, and a dynamic dimension."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module


@dataclass
class Extras:
    offset: torch.Tensor
    factor: float


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(16, 32, bias=False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, batch, gain, *, extras):
        self.calls.add_(1)
        left, right = batch["pair"]
        scores = (self.project(left + right + extras.offset) * gain).to_local()
        return {"scores": scores.reshape(-1, 8) * extras.factor, "mean": scores.mean().detach()}


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
model = parallelize_module(Scorer(), mesh, {"project": ColwiseParallel(use_local_output=False)})
left, right = torch.randn(6, 16, requires_grad=True), torch.randn(6, 16)
torch._dynamo.mark_dynamic(left, 0)
torch._dynamo.mark_dynamic(right, 0)
gain = distribute_tensor(torch.ones(32), mesh, [Shard(0)]).requires_grad_()
result = model({"pair": (left, right)}, gain, extras=Extras(torch.ones(16), 0.5))
result["scores"].sum().backward()
dist.destroy_process_group()
