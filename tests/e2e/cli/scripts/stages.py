"""Two stages, the last with far more weights, each cut over dp and tp."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Block(nn.Module):
    def __init__(self, hidden):
        super().__init__()
        self.up = nn.Linear(64, hidden, bias=False)
        self.down = nn.Linear(hidden, 64, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).relu())


dist.init_process_group("nccl")
shape = (2, dist.get_world_size() // 8, 4)
mesh = init_device_mesh("cuda", shape, mesh_dim_names=("pp", "dp", "tp"))
last = mesh.get_local_rank("pp") == 1
torch.manual_seed(0)
block = Block(2**20 if last else 256).cuda()
parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
fully_shard(block, mesh=mesh["dp"])
stage = PipelineStage(block, int(last), 2, torch.device("cuda"), group=mesh.get_group("pp"))
schedule = ScheduleGPipe(stage, 8, loss_fn=nn.functional.mse_loss)
optimizer = torch.optim.AdamW(block.parameters())
batch = torch.ones(16, 64, device="cuda")
if last:
    schedule.step(target=batch)
else:
    schedule.step(batch)
optimizer.step()
