import argparse

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

parser = argparse.ArgumentParser()
parser.add_argument("--hang", action="store_true")
args = parser.parse_args()
WIDTH = 64


class Part(nn.Module):
    def __init__(self, outputs):
        super().__init__()
        self.linear = nn.Linear(8, outputs)

    def forward(self, x):
        return self.linear(x).tanh()


dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2, dist.get_world_size() // 2), mesh_dim_names=("pp", "dp"))
last = mesh.get_local_rank("pp") == 1
torch.manual_seed(0)
part = Part(WIDTH if last else 8)
stage = PipelineStage(part, int(last), 2, torch.device("cpu"), group=mesh.get_group("pp"))
schedule = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss)
if last:
    schedule.step(target=torch.ones(4, WIDTH))
    dist.all_reduce(part.linear.weight.grad, group=mesh.get_group("dp"))
else:
    schedule.step(torch.ones(4, 8))
if args.hang and last:
    dist.all_reduce(torch.ones(1))
dist.barrier()
