"""A stack of layers, trained in the way that the arguments choose."""

import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WAYS = ["plain", "compiled", "ddp", "fsdp", "tp", "tp-in-part", "pipeline"]
parser = argparse.ArgumentParser()
parser.add_argument("--way", choices=WAYS)
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--chunks", type=int, default=1)
parser.add_argument("--tokens", type=int, default=1024)
args = parser.parse_args()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(2048, 8192, bias=False), nn.Linear(8192, 2048, bias=False)

    def forward(self, x):
        hidden = self.up(x)
        return x + self.down((hidden.sigmoid() * hidden + 1).tanh())


dist.init_process_group("nccl")
torch.cuda.set_device(dist.get_rank() % torch.cuda.device_count())
mesh = init_device_mesh("cuda", (dist.get_world_size(),))
torch.set_default_dtype(torch.bfloat16)
torch.manual_seed(0)
with torch.device("cuda"):
    model = nn.Sequential(*(Block() for _ in range(4)))
if args.way == "compiled":
    model = torch.compile(model)
elif args.way == "ddp":
    model = nn.parallel.DistributedDataParallel(model)
elif args.way == "tp":
    parallelize_module(model, mesh, {"*.up": ColwiseParallel(), "*.down": RowwiseParallel()})
elif args.way == "tp-in-part":
    parallelize_module(model, mesh, {"0.up": ColwiseParallel(), "0.down": RowwiseParallel()})
    same_ranks = dist.new_group()
    for weight in model[1:].parameters():
        weight.register_post_accumulate_grad_hook(
            lambda weight: dist.all_reduce(weight.grad, dist.ReduceOp.AVG, same_ranks)
        )
elif args.way == "fsdp":
    for part in (*model, model):
        fully_shard(part, mesh=mesh)
elif args.way == "pipeline":
    stage = PipelineStage(model, dist.get_rank(), dist.get_world_size(), torch.device("cuda"))
    schedule = ScheduleGPipe(stage, args.chunks, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.AdamW(model.parameters(), foreach=args.way != "tp-in-part")

for _ in range(10):
    optimizer.zero_grad()
    x = torch.randn(args.batch, args.tokens, 2048, device="cuda")
    if args.way != "pipeline":
        model(x).sum().backward()
    elif dist.get_rank() == 0:
        schedule.step(x)
    else:
        schedule.step(target=x)
    optimizer.step()
