"""Checkpointed blocks, each with the annotated phases of a mixture of experts."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.fx import traceback
from torch.profiler import record_function
from torch.utils.checkpoint import checkpoint


def exchange(tokens):
    return all_to_all_single_autograd(tokens, None, None, dist.group.WORLD)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.expert = nn.Linear(16, 16, bias=False)

    def forward(self, x):
        with traceback.annotate({"moe": "dispatch"}):
            routed = exchange(x.cos())
        with traceback.annotate({"moe": "compute", "compile_with_inductor": 0}):
            computed = self.expert(routed).tanh()
        with traceback.annotate({"moe": "combine"}):
            return x + exchange(computed)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x):
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False)
        with record_function("loss"):
            return x.square().mean()


dist.init_process_group("gloo")
Model()(torch.randn(8, 16, requires_grad=True)).backward()
dist.destroy_process_group()
