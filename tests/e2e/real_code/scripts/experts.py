"""Expert parallelism by hand: routing, uneven all-to-all, masks and grouped products."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd

tokens, width, local_experts = int(sys.argv[1]), int(sys.argv[2]), 2


class Experts(nn.Module):
    def __init__(self, ranks):
        super().__init__()
        self.ranks = ranks
        self.router = nn.Linear(width, ranks * local_experts, bias=False)
        self.weights = nn.Parameter(torch.randn(local_experts, width, width))

    def forward(self, x):
        scores, chosen = self.router(x).softmax(-1).topk(2)
        order = chosen.flatten().argsort(stable=True)
        counts = torch.bincount(chosen.flatten(), minlength=self.ranks * local_experts)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        sent, received = (c.view(self.ranks, -1).sum(1).tolist() for c in (counts, arriving))
        routed = all_to_all_single_autograd(x[order // 2], received, sent, dist.group.WORLD)
        owners = torch.arange(counts.numel(), device=x.device) % local_experts
        owners = owners.repeat_interleave(arriving)
        results = torch.zeros_like(routed)
        for expert in range(local_experts):
            mask = owners == expert
            if mask.any():
                results[mask] = routed[mask] @ self.weights[expert]
        ends = arriving.view(self.ranks, -1).sum(0).cumsum(0).int()
        results = results + torch._grouped_mm(routed[owners.argsort()], self.weights, offs=ends)
        back = all_to_all_single_autograd(results, sent, received, dist.group.WORLD)
        weighted = back * scores.flatten()[order, None]
        confident = x[scores[:, 0] > 0.1].sum()
        return torch.zeros_like(x).index_add(0, order // 2, weighted).sum() + confident


dist.init_process_group("nccl")
model = Experts(dist.get_world_size()).to("cuda", torch.bfloat16)
model(
    torch.randn(tokens, width, device="cuda", dtype=torch.bfloat16, requires_grad=True)
).backward()
