"""A pipeline whose stages infer the shapes that they exchange, each sharded over its replicas."""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

schedule_class = getattr(pipelining, f"Schedule{sys.argv[1]}")
several = issubclass(schedule_class, pipelining.schedules.PipelineScheduleMulti)
dist.init_process_group("nccl")
mesh = init_device_mesh("cuda", (dist.get_world_size() // 2, 2), mesh_dim_names=("pp", "dp"))
device = torch.device("cuda", torch.cuda.current_device())
position, ranks = mesh.get_local_rank("pp"), mesh["pp"].size()
count = ranks * (2 if several else 1)

stages = []
for index in range(position, count, ranks):
    layers = [nn.Embedding(100, 32)] if index == 0 else []
    layers += [nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 100 if index == count - 1 else 32)]
    # Zero-bubble schedules refuse a stage whose output is a view, as a `Linear`'s is.
    layers += [nn.Tanh()]
    part = nn.Sequential(*layers).to(device)
    if "--whole" not in sys.argv:
        fully_shard(part, mesh=mesh["dp"])
    stages.append(pipelining.PipelineStage(part, index, count, device, group=mesh.get_group("pp")))


def compute_loss(logits, labels):
    return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


schedule = schedule_class(stages if several else stages[0], 4, loss_fn=compute_loss)
optimizer = torch.optim.SGD([p for stage in stages for p in stage.submod.parameters()], lr=0.1)
for _ in range(10):
    tokens = torch.randint(100, (8, 16), device=device)
    losses = []
    if position == 0:
        schedule.step(tokens)
    elif position == ranks - 1:
        schedule.step(target=tokens, losses=losses)
        print(torch.stack(losses).mean().item())
    else:
        schedule.step()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
