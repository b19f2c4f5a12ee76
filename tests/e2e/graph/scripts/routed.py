"""Tokens sent to their experts, in numbers that only the data tells."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single, all_to_all_single_autograd


class Expert(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(4, 4))

    def forward(self, x, counts):
        arriving = all_to_all_single(counts, None, None, dist.group.WORLD)
        sent, received = counts.tolist(), arriving.tolist()
        routed = all_to_all_single_autograd(x, received, sent, dist.group.WORLD)
        return all_to_all_single_autograd(routed @ self.weight, sent, received, dist.group.WORLD)


dist.init_process_group("gloo")
Expert()(torch.ones(6, 4), torch.tensor([3, 3])).sum().backward()
dist.destroy_process_group()
