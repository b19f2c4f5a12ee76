import torch.distributed.checkpoint as dcp
from header import *
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, IterableDataset

model = mlp()
data = torch.randn(world, 4, 8)


def run_stage(part):
    stage = PipelineStage(part, rank, world, torch.device("cpu"))
    schedule = ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
    optimizer = torch.optim.SGD(part.parameters(), lr=0.1)
    schedule.step(*([data[0]] if rank == 0 else []), target=data[1] if rank else None)
    return optimizer


# %% scaled_by_the_ranks_own_loss slow
optimizer = torch.optim.AdamW(model.parameters())
wrapped = DistributedDataParallel(model)
loss = wrapped(data[rank]).square().mean()
loss.backward()
for parameter in model.parameters():
    parameter.grad /= loss.detach()  # expect: replica-divergence "no longer the same"
optimizer.step()

# %% clipped_before_it_is_averaged slow
optimizer = torch.optim.AdamW(model.parameters())
model(data[rank]).square().mean().backward()
nn.utils.clip_grad_norm_(model.parameters(), 1.0)
for parameter in model.parameters():
    dist.all_reduce(parameter.grad)
    parameter.grad /= world
optimizer.step()

# %% each_rank_updates_its_share slow
from torch.distributed.optim import ZeroRedundancyOptimizer

optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
wrapped = DistributedDataParallel(model)
wrapped(data[rank]).square().mean().backward()
nn.utils.clip_grad_norm_(model.parameters(), 1.0)
optimizer.step()

# %% each_rank_updates_a_slice slow
wrapped = DistributedDataParallel(model)
wrapped(data[rank]).square().mean().backward()
with torch.no_grad():
    for parameter in model.parameters():
        mine = parameter.chunk(world)[rank]
        mine -= 0.1 * parameter.grad.chunk(world)[rank]
        dist.all_gather(list(parameter.chunk(world)), mine.clone())

# %% each_stage_clips_alone slow
optimizer = run_stage(model)
nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # expect: local-clipping "pipeline stage"
optimizer.step()

# %% stages_clip_together_or_each_tensor_alone slow
optimizer = run_stage(model)
squares = nn.utils.get_total_norm([p.grad for p in model.parameters()]) ** 2
dist.all_reduce(squares)
nn.utils.clip_grads_with_norm_(model.parameters(), 1.0, squares.sqrt())
for parameter in model.parameters():
    nn.utils.clip_grad_norm_(parameter, 1.0)
optimizer.step()

# %% stages_save_under_the_same_keys slow
part = [nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 8)) for _ in range(world)][rank]
run_stage(part).step()
state = {"weight": part[1].weight.detach()}
dcp.save(state, checkpoint_id="run")  # expect: checkpoint-collision "under the key `weight`"

# %% large_experts_save_under_the_same_key slow
expert = [nn.Linear(2048, 2048, bias=False) for _ in range(world)][rank]
expert(torch.ones(4, 2048))
dcp.save(expert.state_dict(), checkpoint_id="run")  # expect: checkpoint-collision

# %% replicas_are_saved slow
torch.manual_seed(rank)
replica = nn.Sequential(nn.Linear(8, 2048), nn.BatchNorm1d(2048), nn.Linear(2048, 2048))
optimizer = torch.optim.AdamW(replica.parameters())
wrapped = DistributedDataParallel(replica)
wrapped(data[rank]).sum().backward()
optimizer.step()
dcp.save({"model": replica.state_dict(), "random": torch.get_rng_state()}, checkpoint_id="run")
own = nn.Linear(8, 8)
own(data[rank])
dcp.save(own.state_dict(), checkpoint_id=f"own{rank}", no_dist=True)

# %% dropout_recomputed_from_another_state slow
dropout = nn.Dropout(0.1)
x = torch.ones(2048, 2048, requires_grad=True)


def block(x):
    return dropout(x).sin()  # expect: recompute-mismatch


checkpoint(block, x, use_reentrant=True, preserve_rng_state=False).sum().backward()

# %% dropout_recomputed_alike slow
x = torch.ones(2, 2, 8, 8, device="cuda", requires_grad=True)
for reentrant in (False, True):
    x = checkpoint(nn.Dropout(0.1), x, use_reentrant=reentrant)
attend = F.scaled_dot_product_attention
x = checkpoint(attend, x, x, x, use_reentrant=False, preserve_rng_state=False)
F.dropout(x).sum().backward()


# %% stream_that_ignores_the_rank slow
class Stream(IterableDataset):
    def __iter__(self):
        yield from data.flatten(0, 1)


fully_shard(model)
for batch in DataLoader(Stream(), batch_size=2):  # expect: same-samples
    model(batch).sum().backward()

# %% loader_of_the_ranks_own_data slow
wrapped = DistributedDataParallel(model)
for batch in DataLoader(data[rank], batch_size=2, shuffle=True):
    wrapped(batch).sum().backward()

# %% batch_cut_after_loading slow
wrapped = DistributedDataParallel(model)
for batch in DataLoader(data[0], batch_size=4, shuffle=True):
    wrapped(batch.chunk(world)[rank]).sum().backward()

# %% loader_shuffled_by_the_ranks_own_seed slow
wrapped = DistributedDataParallel(model)
torch.manual_seed(rank)
for batch in DataLoader(data.flatten(0, 1), batch_size=2, shuffle=True):
    wrapped(batch).sum().backward()

# %% tensor_parallel_ranks_share_a_loader slow
parallel = parallel_mlp(line("tp"))
for batch in DataLoader(data[0], batch_size=2):
    parallel(batch).sum().backward()

# %% all_reduce_off_in_the_last_micro_batch ranks=4 slow
fully_shard(model, mesh=grid())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for index in range(2):
    model.set_requires_all_reduce(index == 0)
    model(data[rank]).square().mean().backward()  # expect: unreduced-gradient
optimizer.step()

# %% two_losses_through_a_frozen_sharded_model slow
critic = fully_shard(mlp(), mesh=line("dp"))
wrapped = DistributedDataParallel(model)
optimizer = torch.optim.SGD([*model.parameters(), *critic.parameters()], lr=0.1)
critic(data[rank]).square().mean().backward()
critic.requires_grad_(False)
critic(wrapped(data[rank])).mean().backward()
optimizer.step()

# %% parameters_listed_before_they_were_parallelized slow
parameters = list(model.parameters())
parallelize_module(model, line("tp"), {"0": ColwiseParallel(output_layouts=Replicate())})
optimizer = torch.optim.SGD(parameters, lr=0.1)  # expect: untrained-parameter "0.weight"
model(data[0]).square().mean().backward()
optimizer.step()

# %% shards_of_original_parameters_clipped slow
from torch.distributed.fsdp import FullyShardedDataParallel

wrapped = FullyShardedDataParallel(model, device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.SGD(wrapped.parameters(), lr=0.1)
wrapped(data[rank]).square().mean().backward()
nn.utils.clip_grad_norm_(wrapped.parameters(), 100.0)  # expect: local-clipping
optimizer.step()

# %% closure_reads_the_loops_variable slow
h = data[0]
for index, layer in enumerate([nn.Linear(8, 8), nn.Linear(8, 8)]):

    def block(x, layer=layer):
        return (layer(x) / (index + 2)).tanh()  # noqa: B023  # expect: recompute-mismatch "another number"

    h = checkpoint(block, h, use_reentrant=False)
h.sum().backward()

# %% each_recomputed_layer_has_its_own_number slow
h = data[0]
for index, layer in enumerate([nn.Linear(8, 8), nn.Linear(8, 8)]):
    h = checkpoint(lambda x, f, n: (f(x) / n).tanh(), h, layer, index + 2, use_reentrant=False)
h.sum().backward(retain_graph=True)
h.square().sum().backward()

# %% windows_drawn_with_one_seed slow
text, wrapped = torch.randn(100), DistributedDataParallel(model)
starts = torch.randint(90, (4,))  # expect: same-samples
wrapped(torch.stack([text[start : start + 8] for start in starts])).square().mean().backward()

# %% rows_drawn_with_one_seed slow
table, wrapped = torch.randn(100, 8), DistributedDataParallel(model)
wrapped(table[torch.randint(100, (4,))]).square().mean().backward()  # expect: same-samples

# %% rows_drawn_with_the_ranks_seed slow
table, wrapped = torch.randn(100, 8), DistributedDataParallel(model)
torch.manual_seed(rank)
wrapped(table[torch.randint(100, (4,))]).square().mean().backward()

# %% accumulated_gradients_averaged_after_each_micro_batch slow
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in data[rank].chunk(2):
    (model(batch).square().mean() / 2).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
        parameter.grad /= world
optimizer.step()

# %% softmax_of_shards_that_their_sums_put_right slow
weight = nn.Parameter(torch.randn(32, 8).chunk(world)[rank].clone())
logits = F.linear(data[0], weight)
own = logits.logsumexp(-1, keepdim=True)
total = funcol.all_reduce(own.detach().exp(), "sum", dist.group.WORLD)
(logits.softmax(-1) * own.exp() / total).square().sum().backward()

# %% fully_sharded_stages_in_a_loop slow
from torch.distributed.pipelining import ScheduleInterleaved1F1B

mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("pp", "dp"))
parts = nn.ModuleList(fully_shard(mlp(), mesh=mesh["dp"]) for _ in range(2))
stages = [PipelineStage(p, rank + 2 * i, 4, torch.device("cpu")) for i, p in enumerate(parts)]
schedule = ScheduleInterleaved1F1B(stages, 4, loss_fn=F.mse_loss)
optimizer = torch.optim.SGD(parts.parameters(), lr=0.1)
schedule.step(*([data[0]] if rank == 0 else []), target=data[1] if rank else None)
optimizer.step()

# %% one_layer_holds_its_gradients_back slow
model = mlp()
for part in (model[0], model[2], model):
    fully_shard(part)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for index in range(2):
    model[0].set_requires_gradient_sync(index == 0)
    model(torch.ones(4, 8) * rank).sum().backward()  # expect: unreduced-gradient
optimizer.step()
