"""Where sharded code runs differently on CUDA: `cuda_behaviours.py BEHAVIOUR DEVICE`."""

import sys

import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, randn
from torch.nn.attention import SDPBackend, sdpa_kernel

behaviour, device = sys.argv[1:]
mesh = init_device_mesh(device, (2,))


def sharded(placement, *local_shape, dtype=torch.float32):
    local = torch.ones(local_shape, device=device, dtype=dtype)
    return DTensor.from_local(local, mesh, [placement]).requires_grad_()


def attend(dtype, key_heads=4, **options):
    query = sharded(Shard(1), 2, 4, 128, 64, dtype=dtype)
    key, value = (sharded(Shard(1), 2, key_heads, 128, 64, dtype=dtype) for _ in range(2))
    result = F.scaled_dot_product_attention(query, key, value, **options)
    result.sum().backward()
    print(result.placements, result.stride(), key.grad.placements)


def attention():
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        attend(torch.bfloat16, is_causal=True)
        attend(torch.bfloat16, key_heads=2, enable_gqa=True)
        attend(torch.float32, is_causal=True)


def masked_attention():
    mask = sharded(Replicate(), 128, 128).detach()
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        attend(torch.bfloat16, attn_mask=mask > 0)


def default_attention():
    attend(torch.bfloat16, is_causal=True)
    attend(torch.bfloat16, key_heads=2, enable_gqa=True)
    attend(torch.bfloat16, dropout_p=0.125)


def refused_attention():
    query = torch.ones(2, 4, 128, 64, device=device)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        try:
            print(F.scaled_dot_product_attention(query, query, query).shape)
        except RuntimeError as error:
            print(str(error)[: len("No available kernel")])


def dropout():
    for placement in (Shard(0), Replicate(), Partial()):
        F.dropout(sharded(placement, 4, 8), 0.1).sum().backward()
    F.dropout(sharded(Shard(0), 4, 8), 0.1, training=False)


def random_state():
    sharded(Shard(0), 4, 8).detach().normal_()
    sharded(Replicate(), 4, 8).detach().uniform_()
    if device == "cuda":
        print(randn(4, 8, device_mesh=mesh, placements=[Shard(1)]).to_local().shape)


def all_to_all():
    sharded(Shard(0), 4, 8).redistribute(mesh, [Shard(1)]).square().sum().backward()


def rms_norm():
    result = F.rms_norm(sharded(Shard(1), 2, 8, 16), [16], sharded(Replicate(), 16))
    result.square().sum().backward()


def foreach():
    parameters = [sharded(Shard(0), 4, 8), torch.ones(8, device=device, requires_grad=True)]
    parameters[1].sum().backward()
    parameters[0].grad = torch.ones_like(parameters[0])
    torch.optim.AdamW(parameters).step()


def histogram():
    print(torch.histc(torch.tensor([0, 1, 1, 3], device=device), 4, 0, 4).tolist())


def autocast():
    wide = torch.ones(4, 4, device=device)
    labels = torch.zeros(4, dtype=torch.int64, device=device)
    calls = {name: getattr(torch, name) for name in ("exp", "log", "rsqrt", "sum", "prod", "norm")}
    calls |= {name: getattr(F, name) for name in ("softplus", "gelu", "silu", "normalize")}
    calls |= {
        "linear": lambda x: F.linear(x, wide),
        "einsum": lambda x: torch.einsum("ij,jk", x, wide),
        "conv": lambda x: F.conv1d(x[None], wide[..., None]),
        "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3),
        "pow": lambda x: x**2,
        "mean": lambda x: x.mean(),
        "cumsum": lambda x: x.cumsum(0),
        "softmax": lambda x: x.softmax(-1),
        "layer_norm": lambda x: F.layer_norm(x, [4]),
        "group_norm": lambda x: F.group_norm(x, 2),
        "rms_norm": lambda x: F.rms_norm(x, [4]),
        "cross_entropy": lambda x: F.cross_entropy(x, labels),
        "mse_loss": lambda x: F.mse_loss(x, x),
        "addcmul": lambda x: torch.addcmul(x, x, wide),
        "cat": lambda x: torch.cat([x, wide]),
        "pad": lambda x: F.pad(x, (1, 1), "reflect"),
        "pool": lambda x: nn.AvgPool3d(1)(x[None, None]),
        "interpolate": lambda x: F.interpolate(x[None], 8),
    }
    for dtype in (None, torch.bfloat16):
        with torch.autocast(device, dtype):
            for name, call in calls.items():
                print(name, call(wide @ wide).dtype, call(wide).dtype)


globals()[behaviour]()
