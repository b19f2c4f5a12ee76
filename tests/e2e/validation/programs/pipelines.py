import sys

from header import *
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

OK = "--fault" not in sys.argv
whole = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 8), nn.LayerNorm(8))
part = nn.Sequential(*(whole[:2] if rank == 0 else whole[2:]))
optimizer = torch.optim.Adam(part.parameters())
x, y = torch.randn(2, 8, 8)


# %% divided_by_the_loss_and_the_schedule
def loss_fn(out, target):
    return F.mse_loss(out, target) / 4  # here


stage = PipelineStage(part, rank, 2, torch.device("cpu"))
schedule = Schedule1F1B(stage, 4, loss_fn=loss_fn, scale_grads=not OK)
schedule.step(x) if rank == 0 else schedule.step(target=y)  # here
optimizer.step()

# %% clipped_by_the_norm_of_all_stages slow
schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, loss_fn=F.mse_loss)
schedule.step(x) if rank == 0 else schedule.step(target=y)
squares = nn.utils.get_total_norm([each.grad for each in part.parameters()]).square()  # here
if OK:
    dist.all_reduce(squares)
nn.utils.clip_grads_with_norm_(part.parameters(), 0.01, squares.sqrt())
optimizer.step()

# %% clipped_by_the_sum_of_the_stages_norms slow
schedule = ScheduleGPipe(PipelineStage(part, rank, 2, torch.device("cpu")), 2, loss_fn=F.mse_loss)
schedule.step(x) if rank == 0 else schedule.step(target=y)
norm = nn.utils.get_total_norm([each.grad for each in part.parameters()])
dist.all_reduce(norm)  # partial: not the norm of all stages
nn.utils.clip_grads_with_norm_(part.parameters(), 0.01, norm)
optimizer.step()

# %% gradients_sent_back_by_hand
if rank == 0:
    outputs = [part(chunk) for chunk in x.chunk(2)]
    for output in outputs:
        dist.send(output.detach(), 1)
    for output in outputs if OK else outputs[::-1]:
        gradient = torch.empty_like(output)
        dist.recv(gradient, 1)  # here
        output.backward(gradient)  # here
else:
    inputs = [torch.empty(4, 8) for _ in range(2)]
    for each in inputs:
        dist.recv(each, 0)
    for each, target in zip(inputs, y.chunk(2), strict=True):
        (F.mse_loss(part(each.requires_grad_()), target) / 2).backward()
        dist.send(each.grad, 0)
optimizer.step()

# %% as_many_stages_as_ranks slow
count = len(whole) // world
part = nn.Sequential(*whole[rank * count : (rank + 1) * count])
optimizer = torch.optim.Adam(part.parameters())
stage = PipelineStage(part, rank, world, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
for x, y in torch.randn(3, 2, 8, 8):
    schedule.step(*([x] if rank == 0 else []), target=y if rank == world - 1 else None)
    optimizer.step()
    optimizer.zero_grad()

# %% stages_that_are_fully_sharded ranks=4 slow
mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
index, own = mesh.get_coordinate()
part = fully_shard(whole[:2] if index == 0 else whole[2:], mesh=mesh["dp"])
optimizer = torch.optim.Adam(part.parameters())
stage = PipelineStage(part, index, 2, torch.device("cpu"), group=mesh.get_group("pp"))
schedule = Schedule1F1B(stage, 2, loss_fn=F.mse_loss)
schedule.step(x.chunk(2)[own]) if index == 0 else schedule.step(target=y.chunk(2)[own])
optimizer.step()

# %% one_stage_divides slow
stage = PipelineStage(part, rank, 2, torch.device("cpu"))
schedule = ScheduleGPipe(stage, 2, loss_fn=F.mse_loss, scale_grads=OK or rank == 1)
schedule.step(x) if rank == 0 else schedule.step(target=y)  # here
optimizer.step()
