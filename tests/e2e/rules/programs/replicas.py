from header import *

mesh = line("tp")

# %% seeded_by_rank
model = parallel_mlp(mesh)
torch.manual_seed(1 + rank)
model(torch.randn(4, 8)).sum().backward()  # expect: replica-divergence

# %% unseeded slow
model = parallel_mlp(mesh)
x = torch.randn(4, 8, generator=torch.Generator().manual_seed(rank))
model(x).sum().backward()  # expect: replica-divergence

# %% broadcast_first
model = parallel_mlp(mesh)
torch.manual_seed(1 + rank)
x = torch.randn(4, 8)
dist.broadcast(x, 0)
model(x).sum().backward()

# %% loaded_on_one_rank slow
x = torch.randn(4, 8) if rank == 0 else torch.empty(4, 8)
dist.broadcast(x, 0)
parallel_mlp(mesh)(x).sum().backward()

# %% distributed_from_the_first_rank slow
torch.manual_seed(rank)
x = distribute_tensor(torch.randn(4, 8), mesh, [Replicate()])
y = DTensor.from_local(torch.randn(4, 8), mesh, [Replicate()], run_check=True)
parallel_mlp(mesh)(x + y).sum().backward()

# %% distributed_without_communication slow
torch.manual_seed(rank)
x = torch.randn(4, 8)
x = distribute_tensor(x, mesh, [Replicate()], src_data_rank=None)  # expect: replica-divergence
print(x.sum())

# %% sampler_over_all_ranks
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

model, rows = parallel_mlp(mesh), TensorDataset(torch.randn(16, 8))
for (x,) in DataLoader(rows, batch_size=4, sampler=DistributedSampler(rows)):
    model(x).sum().backward()  # expect: replica-divergence

# %% shuffled_alike slow
from torch.utils.data import DataLoader, TensorDataset

model = parallel_mlp(mesh)
for (x,) in DataLoader(TensorDataset(torch.randn(16, 8)), batch_size=4, shuffle=True):
    model(F.dropout(x)).sum().backward()

# %% dropout_with_own_seeds slow
x = torch.randn(4, 8)
model = parallel_mlp(mesh)
torch.manual_seed(rank)
model(F.dropout(x)).sum().backward()  # expect: replica-divergence

# %% dropout_on_shards slow
model = nn.Sequential(nn.Linear(8, 16), nn.Dropout(), nn.Linear(16, 8))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
x = torch.randn(4, 8)
torch.manual_seed(rank)
parallel_mlp(mesh)(model(x)).sum().backward()

# %% plain_layer_initialised_apart slow
x = torch.randn(4, 8)
torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(8, 8), parallel_mlp(mesh))
model(x).sum().backward()  # expect: replica-divergence

# %% tokens_by_rank slow
table = parallelize_module(nn.Embedding(16, 8), mesh, RowwiseParallel(input_layouts=Replicate()))
table(torch.arange(4) + 4 * rank).sum().backward()  # expect: replica-divergence

# %% python_numbers_by_rank slow
x = torch.tensor([float(rank)] * 8)
print(DTensor.from_local(x, mesh))  # expect: replica-divergence

# %% numpy_by_rank slow
import numpy as np

x = torch.from_numpy(np.random.default_rng(rank).normal(size=(4, 8))).float()
parallel_mlp(mesh)(x)  # expect: replica-divergence

# %% shard_declared_replicated slow
y = sharded(mesh, 0, 4, 8).to_local().tanh()
print(DTensor.from_local(y, mesh, [Replicate()]))  # expect: replica-divergence

# %% two_column_parallel_layers slow
model = nn.Sequential(nn.Linear(8, 16), nn.Linear(8, 16))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "1": ColwiseParallel()})
model(torch.randn(4, 8))  # expect: replica-divergence

# %% sequence_shard_into_column_parallel slow
first = parallelize_module(nn.Linear(8, 8), mesh, ColwiseParallel(output_layouts=Shard(1)))
parallel_mlp(mesh)(first(torch.randn(2, 4, 8))).sum().backward()  # expect: replica-divergence

# %% own_batch_declared_sharded slow
plan = {"0": ColwiseParallel(input_layouts=Shard(0)), "2": RowwiseParallel(output_layouts=Shard(0))}
model = parallelize_module(mlp(), mesh, plan)
torch.manual_seed(rank)
model(torch.randn(4, 8)).square().mean().backward()

# %% implicitly_replicated slow
x = sharded(mesh, 1, 4, 8)
torch.manual_seed(rank)
with implicit_replication():
    print(x * torch.randn(4, 1))  # expect: replica-divergence

# %% implicitly_replicated_table slow
with implicit_replication():
    print(sharded(mesh, 1, 4, 8) * torch.arange(8.0))

# %% local_maximum_as_a_scale slow
x = sharded(mesh, 0, 4, 8)
peak = DTensor.from_local(x.to_local().abs().amax(), mesh)  # expect: replica-divergence
print(x / peak)

# %% large_batches_by_rank slow
layer = parallelize_module(nn.Linear(2048, 2048), mesh, ColwiseParallel())
layer(torch.randn(2048, 2048).chunk(world)[rank])  # expect: replica-divergence

# %% replica_changed_on_one_rank slow
x = torch.ones(4, 8)
if rank == 0:
    x[0] = 5
parallel_mlp(mesh)(x)  # expect: replica-divergence

# %% random_dtensors slow
x = replicated(mesh, 4, 8).normal_()
parallel_mlp(mesh)(F.dropout(x).to_local()).sum().backward()

# %% seeded_by_global_rank ranks=4 slow
mesh = grid()
model = fully_shard(parallel_mlp(mesh["tp"]), mesh=mesh["dp"])
torch.manual_seed(rank)
model(torch.randn(4, 8)).sum().backward()  # expect: replica-divergence "`tp`"

# %% replica_written_through_its_shard slow
gain = replicated(mesh, 8)
torch.manual_seed(rank)
gain.to_local().normal_()
print(sharded(mesh, 0, 4, 8) * gain)  # expect: replica-divergence "`gain`"

# %% replica_loaded_through_its_shard slow
model = parallel_mlp(mesh)
for parameter in model.parameters():
    local = parameter.detach().to_local()
    local.copy_(torch.randn(local.shape))
model(torch.randn(4, 8)).sum().backward()

# %% hybrid_sharding_of_unseeded_weights ranks=4 slow
torch.manual_seed(rank)
model = fully_shard(mlp(), mesh=grid())  # expect: replica-divergence "`dp`"
model(torch.randn(4, 8)).sum().backward()
step(*model.parameters())

# %% seed_agreed_on_by_a_reduction slow
seed = torch.tensor(7 + rank)
dist.all_reduce(seed, dist.ReduceOp.MIN)
model = parallel_mlp(mesh)
torch.manual_seed(seed.item())
model(torch.randn(4, 8)).sum().backward()

# %% seed_from_the_first_rank slow
box = [7 + rank]
dist.broadcast_object_list(box, 0)
model = parallel_mlp(mesh)
torch.manual_seed(box[0])
model(torch.randn(4, 8)).sum().backward()
torch.manual_seed(box[0] + rank)
model(torch.randn(4, 8))  # expect: replica-divergence

# %% batch_from_the_first_rank slow
box = [torch.randn(4, 8) if rank == 0 else None]
dist.broadcast_object_list(box, 0)
parallel_mlp(mesh)(box[0]).sum().backward()

# %% scaled_by_a_reduced_number slow
peak = torch.tensor(1.0 + rank)
dist.all_reduce(peak, dist.ReduceOp.MAX)
parallel_mlp(mesh)(torch.randn(4, 8) / peak.item()).sum().backward()
