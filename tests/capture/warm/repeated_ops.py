"""Random ops on DTensors that differ in one respect, each many times. It takes a seed."""

import contextlib
import logging
import random
import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.experimental import implicit_replication
from torch.distributed.tensor.parallel import loss_parallel

logging.disable()  # torch logs each error with its stack.
chance = random.Random(int(sys.argv[1]))
grid = init_device_mesh("cuda", (2, 2), mesh_dim_names=("dp", "tp"))
MESHES = [grid["tp"], grid["dp"], grid, init_device_mesh("cuda", (2, 2))]
PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial(), Partial("avg")]
SCOPES = [contextlib.nullcontext, loss_parallel, implicit_replication, torch.inference_mode]
OPS = [
    lambda x, y: x + y,
    lambda x, y: x @ y.t(),
    lambda x, y: x * chance.choice([1, 1.0, True, 2]),
    lambda x, y: x.t(),
    lambda x, y: x.view(-1),
    lambda x, y: x.reshape(-1),
    lambda x, y: x.contiguous(),
    lambda x, y: x.unsqueeze(chance.randrange(2)).squeeze(),
    lambda x, y: x.detach().mul_(2),
    lambda x, y: x.detach().t().add_(y.detach().t()),
    lambda x, y: x.detach().clone().unsqueeze_(0),
    lambda x, y: torch.add(x.detach(), y.detach(), out=torch.empty_like(y)),
    lambda x, y: x.sum(chance.randrange(2)),
    lambda x, y: x.max(chance.randrange(2))[0],
    lambda x, y: x.argmax(chance.randrange(2)),
    lambda x, y: x.chunk(2, chance.randrange(2))[1],
    lambda x, y: torch.cat([x, y], chance.randrange(2)),
    lambda x, y: x.log_softmax(1),
    lambda x, y: x.to(chance.choice([torch.float16, "cpu", "cuda"])),
    lambda x, y: torch.zeros_like(x, device=chance.choice(["cpu", "cuda", "meta"])),
    lambda x, y: torch.nn.functional.dropout(x),
    lambda x, y: torch.nn.functional.layer_norm(x, x.shape[1:]),
    lambda x, y: x + torch.ones(x.shape, device="cuda"),
    lambda x, y: x.redistribute(placements=[Replicate()] * x.device_mesh.ndim, async_op=True).t(),
]


def draw_one_of(choices):
    """Mostly the first, so that most tensors are alike."""
    return choices[0] if chance.random() < 0.8 else chance.choice(choices)


def draw_tensor():
    mesh, size = draw_one_of(MESHES), draw_one_of([4, 512])
    dtype = draw_one_of([torch.float32, torch.int64])
    local = torch.arange(size, device="cuda").to(dtype).repeat(size, 1)
    local = draw_one_of([local, local.t()]).requires_grad_(dtype.is_floating_point)
    tensor = DTensor.from_local(local, mesh, [draw_one_of(PLACEMENTS) for _ in range(mesh.ndim)])
    # A redistribution leaves a shard with other strides than its spec has.
    placements = draw_one_of([None, [Replicate()] * mesh.ndim])
    return tensor.redistribute(mesh, placements) if placements else tensor


def describe(result, x):
    """What no record holds."""
    shares = result.untyped_storage() is x.untyped_storage()
    version = x.is_inference() or x._version
    return f"{result._spec!r} {result.stride()} {result._is_view()} {shares} {version}"


def run_one(_):
    try:
        with draw_one_of(SCOPES)():
            x, y = draw_tensor(), draw_tensor()
            result = chance.choice(OPS)(x, y)
        print(describe(result, x))
        if result.requires_grad:
            print(describe(*torch.autograd.grad(result, x, torch.ones_like(result)), x))
    except (RuntimeError, AssertionError, ValueError) as error:
        print(type(error).__name__)


list(map(run_one, range(600)))
