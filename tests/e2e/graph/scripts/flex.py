"""FlexAttention on a rank's heads, with a block mask and a score that takes a tensor."""

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.fx import traceback
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

attend = torch.compile(flex_attention)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.Linear(64, 64, bias=False)
        self.out = nn.Linear(64, 64, bias=False)
        self.register_buffer("slopes", torch.ones(2))

    def forward(self, x, mask):
        def alibi(score, batch, head, query, key):
            return score + self.slopes[head] * (key - query)

        q = self.heads(x).unflatten(-1, (-1, 16)).transpose(1, 2)
        with traceback.annotate({"compile_with_inductor": "flex_attention"}):
            mixed = attend(q, q, q, score_mod=alibi, block_mask=mask)
        return self.out(mixed.transpose(1, 2).flatten(2))


def causal(batch, head, query, key):
    return query >= key


mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
plan = {"heads": ColwiseParallel(), "out": RowwiseParallel()}
model = parallelize_module(Attention().cuda(), mesh, plan)
mask = create_block_mask(causal, None, None, 256, 256)
model(torch.randn(2, 256, 64, device="cuda"), mask).sum().backward()
