"""A tuned Triton kernel under `local_map`, and a custom operator that exists only for CUDA."""

import torch
import triton
import triton.language as tl
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map


@triton.autotune([triton.Config({"block": 128}), triton.Config({"block": 256})], key=["count"])
@triton.jit
def scale_kernel(source, target, count, block: tl.constexpr):
    offsets = tl.program_id(0) * block + tl.arange(0, block)
    numbers = tl.load(source + offsets, mask=offsets < count)
    addresses = target + offsets
    tl.store(addresses, 2 * numbers, mask=offsets < count)


def launch(x):
    assert x.is_cuda
    result = torch.empty_like(x)
    scale_kernel[lambda meta: (triton.cdiv(x.numel(), meta["block"]),)](x, result, x.numel())
    return result


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return launch(x)

    @staticmethod
    def backward(ctx, gradient):
        return launch(gradient.contiguous())


@torch.library.custom_op("kernels::scale", mutates_args=(), device_types="cuda")
def scale(x: torch.Tensor) -> torch.Tensor:
    return launch(x)


@torch.library.triton_op("kernels::traced_scale", mutates_args=())
def traced_scale(x: torch.Tensor) -> torch.Tensor:
    result = torch.empty_like(x)
    torch.library.wrap_triton(scale_kernel)[(1,)](x, result, x.numel())
    return result


scale.register_fake(torch.empty_like)
scale.register_autograd(lambda ctx, gradient: scale(gradient))
traced_scale.register_autograd(lambda ctx, gradient: traced_scale(gradient))

mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
weight = distribute_tensor(torch.randn(64, 32, device="cuda", requires_grad=True), mesh, [Shard(0)])
on_shards = local_map(lambda x: traced_scale(scale(Scale.apply(x))), [Shard(0)], ([Shard(0)],))
on_shards(weight).sum().full_tensor().backward()
assert weight.grad.placements == (Shard(0),)
