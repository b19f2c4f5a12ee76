import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class Pool(torch.autograd.Function):
    @staticmethod
    def forward(ctx, local):
        out = local.new_empty(dist.get_world_size() * local.size(0), local.size(1))
        dist.all_gather_into_tensor(out, local.contiguous())
        return out

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad.chunk(dist.get_world_size())[dist.get_rank()]


class BiEncoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(40, 12)
        self.proj = nn.Linear(12, 12, bias=False)

    def encode(self, ids):
        return self.proj(self.words(ids).mean(1))

    def forward(self, queries, passages):
        q, p = self.encode(queries), self.encode(passages)
        candidates = Pool.apply(p)
        gold = dist.get_rank() * len(q) + torch.arange(len(q))
        return F.cross_entropy(q @ candidates.T, gold)


dist.init_process_group(backend="gloo")
rank = dist.get_rank()
world = dist.get_world_size()
torch.manual_seed(10)
model = fully_shard(BiEncoder(), mesh=init_device_mesh("cpu", (world,)))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5)
for _ in range(3):
    queries, passages = torch.randint(40, (8, 3)), torch.randint(40, (8, 6))
    model(queries.chunk(world)[rank], passages.chunk(world)[rank]).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
