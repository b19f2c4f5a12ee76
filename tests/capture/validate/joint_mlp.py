"""With a folder, each rank saves what PyTorch computes, eagerly and from the joint graph."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch._functorch import aot_autograd as aot
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
torch.manual_seed(0)
model = nn.Sequential(*(layer for _ in range(2) for layer in (nn.Linear(16, 16), nn.GELU())))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
x = torch.randn(4, 16)
# The tangent with which validation differentiates an exported graph.
tangent = torch.randn(4, 16, generator=torch.Generator().manual_seed(0))


def step(output):
    output.backward(tangent)
    results = [output.detach(), *(parameter.grad.to_local() for parameter in model.parameters())]
    model.zero_grad()
    return results


results = {"recorded": step(model(x))}
if sys.argv[1:]:
    with contextlib.ExitStack() as stack:
        joint = aot.aot_export_joint_with_descriptors(stack, model, (x,))
        compiled = aot.aot_compile_joint_with_descriptors(joint)
    results["exported"] = step(compiled(*model.parameters(), x))
    torch.save(results, f"{sys.argv[1]}/{dist.get_rank()}.pt")
dist.destroy_process_group()
