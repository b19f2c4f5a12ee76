"""Trains under DDP with the packages of GPU kernels that the argument names."""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn

torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
torch.manual_seed(0)
TOKENS = int(os.environ.get("TOKENS", 16))


class Flash(nn.Module):
    def __init__(self):
        from flash_attn.ops.triton.layer_norm import RMSNorm

        super().__init__()
        self.norm, self.qkv = RMSNorm(32), nn.Linear(32, 96)

    def forward(self, x):
        from flash_attn import flash_attn_func, flash_attn_varlen_func
        from flash_attn.layers.rotary import apply_rotary_emb

        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 8)).unbind(2)
        angles = torch.arange(TOKENS * 4, device="cuda").view(-1, 4) / 9
        q = apply_rotary_emb(q, angles.cos(), angles.sin())
        whole = flash_attn_func(q, k[:, :, :2], v[:, :, :2], causal=True)
        starts = torch.arange(len(x) + 1, device="cuda", dtype=torch.int32) * TOKENS
        packed = (each.flatten(0, 1) for each in (q, k, v))
        local = flash_attn_varlen_func(*packed, starts, starts, TOKENS, TOKENS, window_size=(4, 0))
        return (whole + local.view_as(whole)).flatten(2)


if sys.argv[1] == "flash":
    from apex.optimizers import FusedAdam as Optimizer

    model, half = Flash().cuda().bfloat16(), torch.bfloat16
else:
    import transformer_engine.pytorch as te
    from transformer_engine.pytorch.optimizers import FusedAdam as Optimizer

    options = {"hidden_dropout": 0, "attention_dropout": 0, "attn_input_format": "bshd"}
    model, half = te.TransformerLayer(32, 64, 4, 2, activation="swiglu", **options), torch.float32

model = nn.parallel.DistributedDataParallel(model)
optimizer = Optimizer(model.parameters(), lr=1e-2)
torch.manual_seed(dist.get_rank())
for _ in range(10):
    model(torch.randn(2, TOKENS, 32, device="cuda", dtype=half)).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
