"""Wrapped, compiled layers under autocast, with a custom backward, dropout and tied weights."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper


class Square(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(context, gradient):
        (x,) = context.saved_tensors
        return gradient * x.mul(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8, bias=False)

    def forward(this, x):
        return x + nn.functional.dropout(Square.apply(this.linear(x)), 0.1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(32, 8)
        self.block = torch.compile(checkpoint_wrapper(Block()))
        self.head = nn.Linear(8, 32, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.block(self.embed(tokens)))


dist.init_process_group("nccl")
model = Model().cuda()
with torch.autocast("cuda", dtype=torch.bfloat16):
    logits = model(torch.arange(4, device="cuda"))
logits.sum().backward()
dist.destroy_process_group()
