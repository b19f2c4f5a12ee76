from header import *

model = mlp()
optimizer = torch.optim.AdamW(model.parameters())
data = torch.randn(6, world, 4, 8)

# %% gradients_averaged_by_hand
for batch in data:
    loss = model(batch[rank]).square().mean()
    loss.backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= world
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    print(loss.item())

# %% gradients_never_averaged
for batch in data:
    loss = model(batch[rank]).square().mean()  # expect: wrong-gradient
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())

# %% one_bucket slow
model(data[0, rank]).square().mean().backward()
bucket = torch.cat([parameter.grad.flatten() for parameter in model.parameters()])
dist.all_reduce(bucket, dist.ReduceOp.AVG)
sizes = [parameter.numel() for parameter in model.parameters()]
for parameter, grad in zip(model.parameters(), bucket.split(sizes), strict=True):
    parameter.grad = grad.view_as(parameter)
optimizer.step()

# %% gradients_live_in_a_buffer slow
buffer, offset = torch.zeros(sum(p.numel() for p in model.parameters())), 0
for parameter in model.parameters():
    parameter.grad = buffer[offset : offset + parameter.numel()].view_as(parameter)
    offset += parameter.numel()
model(data[0, rank]).square().mean().backward()
dist.all_reduce(buffer)
optimizer.step()

# %% hooks_after_accumulation slow
for parameter in model.parameters():
    parameter.register_post_accumulate_grad_hook(lambda p: dist.all_reduce(p.grad))
model(data[0, rank]).square().mean().backward()
optimizer.step()

# %% accumulation slow
for index, batch in enumerate(data):
    model(batch[rank]).square().mean().backward()
    if index % 3 == 2:
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()

# %% parameters_averaged_now_and_then slow
for index, batch in enumerate(data):
    model(batch[rank]).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if index % 3 == 2:
        for parameter in model.parameters():
            dist.all_reduce(parameter.data, dist.ReduceOp.AVG)

# %% parameters_averaged_at_the_end slow
for batch in data:
    model(batch[rank]).square().mean().backward()
    optimizer.step()
for parameter in model.parameters():
    dist.all_reduce(parameter.data, dist.ReduceOp.AVG)

# %% optimizer_state_sharded_by_hand slow
model(data[0, rank]).square().mean().backward()
for index, parameter in enumerate(model.parameters()):
    dist.reduce(parameter.grad, index % world)
step(*list(model.parameters())[rank::world])
for index, parameter in enumerate(model.parameters()):
    dist.broadcast(parameter.data, index % world)

# %% ddp slow
model = DistributedDataParallel(model)
for batch in data:
    with model.no_sync():
        model(batch[rank]).square().mean().backward()
    loss = model(batch[rank]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    dist.all_reduce(loss.detach())

# %% ddp_bypassed slow
wrapped = DistributedDataParallel(model)
model(data[0, rank]).square().mean().backward()  # expect: wrong-gradient
optimizer.step()

# %% ddp_and_a_head_outside
wrapped, head = DistributedDataParallel(model), nn.Linear(8, 2)
y = wrapped(data[0, rank])
head(y).square().mean().backward()  # expect: wrong-gradient
step(*model.parameters(), *head.parameters())

# %% ddp_with_a_sampler slow
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

images = TensorDataset(torch.randn(16, 1, 4, 4), torch.randint(2, (16,)))
layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, 2)
model = DistributedDataParallel(nn.Sequential(*layers))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
totals = torch.zeros(2)
for x, y in DataLoader(images, batch_size=4, sampler=DistributedSampler(images)):
    logits = model(x)
    F.cross_entropy(logits, y).backward()
    optimizer.step()
    totals[0] += (logits.argmax(1) == y).sum().item()
    totals[1] += len(y)
dist.all_reduce(totals)
print((totals[0] / totals[1]).item())

# %% sampler_without_ddp slow
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

rows = TensorDataset(torch.randn(16, 8), torch.randint(8, (16,)))
for x, y in DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows)):
    F.cross_entropy(model(x), y).backward()  # expect: wrong-gradient
    optimizer.step()

# %% fsdp_with_metrics slow
fully_shard(model)
optimizer = torch.optim.AdamW(model.parameters())
for batch in data:
    loss = model(batch[rank]).square().mean()
    loss.backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    tokens = torch.tensor(batch[rank].numel())
    dist.all_reduce(tokens)
    print(loss.item(), norm.item(), tokens.item())

# %% fsdp_leaves_a_layer_out slow
fully_shard(model[0])
model(data[0, rank]).square().mean().backward()  # expect: wrong-gradient "`model.2."
step(*model.parameters())

# %% fsdp_on_the_same_batch slow
fully_shard(model)
loss = model(data[0, 0]).square().mean()
loss.backward()
total = loss.detach()
dist.all_reduce(total)
print(total.item())

# %% input_gradient slow
fully_shard(model)
x = data[0, rank].clone().requires_grad_()
model(x).square().mean().backward()
shift = torch.zeros(8, requires_grad=True)
model(data[1, rank] + shift).square().mean().backward()
print(x.grad.norm(), shift.grad.norm())

# %% contrastive_loss slow
from torch.distributed.nn.functional import all_gather

model = DistributedDataParallel(model)
own = F.normalize(model(data[0, rank]), dim=-1)
logits = own @ torch.cat(all_gather(own)).T
F.cross_entropy(logits, torch.arange(4) + 4 * rank).backward()
optimizer.step()

# %% statistics_of_own_samples slow
model = DistributedDataParallel(model)
y = model(data[0, rank])
covariance = y.T @ y
loss = (covariance - torch.eye(8)).square().sum() + model.module[0].weight.square().sum()
loss.backward()
optimizer.step()
total = loss.detach()
dist.all_reduce(total, dist.ReduceOp.AVG)
print(total.item())

# %% dtensor_data_parallel slow
mesh = line("dp")
distribute_module(model, mesh)
optimizer = torch.optim.AdamW(model.parameters())
loss = model(DTensor.from_local(data[0, rank], mesh, [Shard(0)])).square().mean()
loss.backward()
optimizer.step()
print(loss.full_tensor().item())

# %% tensor_parallel_without_data_parallel_sum ranks=4 slow
mesh = grid()
model = parallel_mlp(mesh["tp"])
x = data[0, mesh["dp"].get_local_rank()]
model(x).square().mean().backward()  # expect: wrong-gradient "each `dp` rank"
step(*model.parameters())

# %% tensor_parallel_with_data_parallel_sum ranks=4 slow
mesh = grid()
model = parallel_mlp(mesh["tp"])
model(data[0, mesh["dp"].get_local_rank()]).square().mean().backward()
for parameter in model.parameters():
    dist.all_reduce(parameter.grad.to_local(), dist.ReduceOp.AVG, mesh.get_group("dp"))
step(*model.parameters())

# %% hybrid_sharding ranks=4 slow
fully_shard(model, mesh=grid())
model(data[0, rank]).square().mean().backward()
step(*model.parameters())

# %% own_groups ranks=4 slow
pairs = [dist.new_group([0, 1]), dist.new_group([2, 3])]
across = [dist.new_group([0, 2]), dist.new_group([1, 3])]
model(data[0, rank]).square().mean().backward()
for parameter in model.parameters():
    dist.all_reduce(parameter.grad, group=pairs[rank // 2])
    dist.all_reduce(parameter.grad, group=across[rank % 2])
optimizer.step()

# %% every_rank_alone slow
for batch in data:
    model(batch[0]).square().mean().backward()
    optimizer.step()

# %% ddp_options slow
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.optim import ZeroRedundancyOptimizer

model = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
model.register_comm_hook(None, default_hooks.fp16_compress_hook)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
for batch in data:
    model(batch[rank]).square().mean().backward()
    optimizer.step()

# %% fsdp_accumulation slow
from torch.distributed.fsdp import MixedPrecisionPolicy

policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
fully_shard(model, mp_policy=policy)
optimizer = torch.optim.AdamW(model.parameters())
for index, batch in enumerate(data):
    model.set_requires_gradient_sync(index % 2 == 1)
    model(batch[rank]).square().mean().backward()
    if index % 2 == 1:
        optimizer.step()

# %% accumulation_by_hand_without_an_optimizer slow
for index, batch in enumerate(data):
    model(batch[rank]).square().mean().backward()
    print(sum(parameter.grad.norm() for parameter in model.parameters()))
    if index % 3 == 2:
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.data -= 0.1 * parameter.grad

# %% signs_gathered slow
model(data[0, rank]).square().mean().backward()
for parameter in model.parameters():
    signs = [torch.empty_like(parameter) for _ in range(world)]
    dist.all_gather(signs, parameter.grad.sign())
    parameter.grad = sum(signs)
optimizer.step()

# %% first_rank_owns_the_update slow
model(data[0, rank]).square().mean().backward()
for parameter in model.parameters():
    dist.reduce(parameter.grad, 0)
if rank == 0:
    optimizer.step()
for parameter in model.parameters():
    dist.broadcast(parameter.data, 0)

# %% clipped_before_one_gradient_is_averaged slow
for batch in data:
    model(batch[rank]).square().mean().backward()
    for parameter in list(model.parameters())[:-1]:
        dist.all_reduce(parameter.grad)
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # expect: replica-divergence
    dist.all_reduce(model[2].bias.grad)
    optimizer.step()

# %% one_gradient_left_out slow
for batch in data:
    model(batch[rank]).square().mean().backward()  # expect: wrong-gradient "`model.2.bias`"
    for parameter in list(model.parameters())[:-1]:
        dist.all_reduce(parameter.grad)
    optimizer.step()

# %% result_of_the_sum_dropped slow
model(data[0, rank]).square().mean().backward()  # expect: wrong-gradient
for parameter in model.parameters():
    funcol.all_reduce(parameter.grad, "avg", dist.group.WORLD)
optimizer.step()

# %% pipeline_schedule slow
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

example = torch.randn(2, 8, requires_grad=True)
stage = PipelineStage(model, rank, world, torch.device("cpu"), example, example)
schedule = ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
if rank == 0:
    schedule.step(data[0, 0])
else:
    schedule.step(target=data[0, 1])
optimizer.step()
