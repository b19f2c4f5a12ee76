"""A branch on a tensor's value, which no export can follow, and a term on rank 0 alone."""

import torch
import torch.distributed as dist
from torch import nn


class Clipped(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4, bias=False)

    def forward(self, x):
        y = self.linear(x)
        if y.abs().max() > 1000:
            y = y / 2
        return y.sin() if dist.get_rank() == 0 else y


dist.init_process_group("gloo")
Clipped()(torch.ones(2, 4)).sum().backward()
dist.destroy_process_group()
