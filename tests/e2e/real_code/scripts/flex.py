"""FlexAttention on a rank's heads, with a document mask and a learned bias; a parallel loss."""

import sys

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

length, width = int(sys.argv[1]), int(sys.argv[2])
attend = torch.compile(flex_attention)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(width, width, bias=False) for _ in range(4))
        self.head = nn.Linear(width, 128, bias=False)

    def forward(self, x, mask):
        q, k, v = (f(x).unflatten(-1, (-1, 16)).transpose(1, 2) for f in (self.q, self.k, self.v))
        slopes = torch.arange(q.shape[1], device=x.device) / 8

        def bias(score, batch, head, query, key):
            return score + slopes[head] * (key - query)

        heads = attend(q, k, v, score_mod=bias, block_mask=mask)
        return self.head(self.out(heads.transpose(1, 2).flatten(2)))


mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
torch.manual_seed(0)
plan = {name: ColwiseParallel() for name in "qkv"} | {
    "out": RowwiseParallel(output_layouts=Replicate()),
    "head": ColwiseParallel(use_local_output=False),
}
model = parallelize_module(Attention().cuda(), mesh, plan)
documents = torch.arange(length, device="cuda") // 100


def same_document(batch, head, query, key):
    return (documents[query] == documents[key]) & (query >= key)


mask = create_block_mask(same_document, None, None, length, length)
logits = model(torch.randn(2, length, width, device="cuda"), mask)
with loss_parallel():
    labels = torch.randint(128, (2 * length,), device="cuda")
    nn.functional.cross_entropy(logits.flatten(0, 1), labels).backward()
assert model.q.weight.grad.shape == (width, width)
