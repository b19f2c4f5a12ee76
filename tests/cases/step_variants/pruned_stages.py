import copy

import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe


class GPT(nn.Module):
    def __init__(self):
        super().__init__()
        self.wte = nn.Embedding(18, 8)
        self.layers = nn.ModuleDict({str(i): nn.Linear(8, 8) for i in range(4)})
        self.lm_head = nn.Linear(8, 18, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, x):
        x = x if self.wte is None else self.wte(x)
        for layer in self.layers.values():
            x = x + F.gelu(layer(x))
        return x if self.lm_head is None else self.lm_head(x)


def cut(whole, index, count):
    part = copy.deepcopy(whole)
    part.layers = nn.ModuleDict({k: m for k, m in part.layers.items() if int(k) * count // 4 == index})
    if index > 0:
        part.wte = None
    if index < count - 1:
        part.lm_head = None
    return part


dist.init_process_group(backend="gloo")
rank = dist.get_rank()
world = dist.get_world_size()
torch.manual_seed(30)
model = cut(GPT(), rank, world)
stage = PipelineStage(model, rank, world, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 4, loss_fn=lambda out, y: F.cross_entropy(out.transpose(1, 2), y))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-5)
for _ in range(3):
    ids = torch.randint(18, (8, 6))
    inputs = [ids[:, :-1].contiguous()] if stage.is_first else []
    optimizer.zero_grad()
    schedule.step(*inputs, target=ids[:, 1:] if stage.is_last else None)
    optimizer.step()
dist.destroy_process_group()
