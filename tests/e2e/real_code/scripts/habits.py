"""FSDP2 with the trainers' habits that the arguments name. Only `tokens` adds to a step."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

dist.init_process_group("nccl")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)).cuda()
for layer in model:
    fully_shard(layer)
fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(dist.get_rank())


@torch.no_grad()
def evaluate():
    total = sum(model(torch.randn(4, 8, device="cuda")).mean() for _ in range(3))
    dist.all_reduce(total)


def step():
    model(torch.randn(4, 8, device="cuda")).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


if "count" in sys.argv:
    dist.all_reduce(torch.tensor(sum(p.numel() for p in model.parameters()), device="cuda"))
if "sanity" in sys.argv:
    evaluate()
if "probe" in sys.argv:
    model(torch.randn(1, 8, device="cuda"))
if "library" in sys.argv:
    import engine

    assert engine.fit(step) == "done"
else:
    for iteration in range(100):
        if "first" in sys.argv and iteration % 50 == 0:
            evaluate()
        if "tokens" in sys.argv:
            dist.all_reduce(torch.tensor(4, device="cuda"))
        step()
        if "each" in sys.argv:
            evaluate()
        if "log" in sys.argv and iteration == 0:
            dist.all_reduce(torch.ones(3, device="cuda"))
dist.barrier()
