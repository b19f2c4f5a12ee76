from header import *

mesh = line("tp")
x = sharded(mesh, 0, 4, 8)

# %% evaluation_on_one_rank slow
model = fully_shard(mlp(), mesh=mesh)
if rank == 0:
    model(torch.randn(4, 8))  # expect: collective-mismatch "never calls it"

# %% implicit_collective_on_one_rank slow
if rank == 1:
    print(x.square().sum().sqrt())  # expect: collective-mismatch "rank 1 waits in all_reduce"
dist.barrier()

# %% metric_on_one_rank slow
model = fully_shard(mlp(), mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(100):
    loss = model(torch.randn(4, 8)).sum()
    loss.backward()
    optimizer.step()
    if rank == 0:
        print(loss.item())
        dist.all_reduce(loss.detach())  # expect: collective-mismatch

# %% clipping_on_one_rank slow
model = parallel_mlp(mesh)
model(torch.randn(4, 8)).sum().backward()
if rank == 0:
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # expect: collective-mismatch

# %% sizes
dist.all_reduce(torch.ones(4 + rank))  # expect: collective-mismatch "16 B of f32"

# %% dtypes slow
dist.all_reduce(torch.tensor(1.5 if rank else 0))  # expect: collective-mismatch "i64"

# %% roots slow
dist.broadcast(torch.ones(4), src=rank)  # expect: collective-mismatch "root"

# %% order slow
a, b = torch.ones(4), torch.ones(4)
if rank == 0:
    dist.all_reduce(a)  # expect: collective-mismatch
    dist.broadcast(b, 0)
else:
    dist.broadcast(b, 0)
    dist.all_reduce(a)

# %% same_calls_in_both_branches slow
if rank == 0:
    dist.broadcast(torch.ones(4), 0)
    print(x.full_tensor())
    dist.barrier()
else:
    dist.broadcast(torch.empty(4), 0)
    x.full_tensor()
    dist.barrier()

# %% first_rank_goes_first slow
if rank != 0:
    dist.barrier()
rows = torch.arange(8)
if rank == 0:
    dist.barrier()

# %% loop_length_by_rank slow
for _ in range(2 + rank):
    dist.all_reduce(torch.ones(1))  # expect: collective-mismatch

# %% uneven_number_of_batches slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _, batch in enumerate(torch.randn(5, 4, 8)[rank::world]):
    model(batch).sum().backward()  # expect: collective-mismatch "3 times, but rank 1 only 2"
    optimizer.step()

# %% uneven_number_of_batches_joined slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
with model.join():
    for batch in torch.randn(5, 4, 8)[rank::world]:
        model(batch).sum().backward()
        optimizer.step()

# %% uneven_number_of_batches_cut slow
model = fully_shard(mlp(), mesh=mesh)
for index, batch in enumerate(torch.randn(5, 4, 8)[rank::world]):
    if index == 2:
        break
    model(batch).sum().backward()

# %% uneven_evaluation_without_collectives slow
model, total = mlp(), torch.zeros(())
with torch.no_grad():
    for batch in torch.randn(9, 4, 8)[rank::world]:
        total += model(batch).sum()
dist.all_reduce(total)

# %% early_exit slow
import sys

if rank != 0:
    sys.exit(0)
print(x.full_tensor())  # expect: collective-mismatch

# %% backward_on_one_rank slow
loss = fully_shard(mlp(), mesh=mesh)(torch.randn(4, 8)).sum()  # expect: collective-mismatch
if rank == 0:
    loss.backward()
dist.barrier()

# %% branch_on_own_data slow
if torch.tensor([1.0, -1.0])[rank].item() > 0:
    dist.all_reduce(torch.ones(2))  # expect: collective-mismatch

# %% hang_after_an_unrelated_branch slow
loss = parallel_mlp(mesh)(torch.randn(4, 8)).square().mean()
if not torch.isfinite(loss):
    print("diverged")
if rank == 0:
    print(x.full_tensor())  # expect: collective-mismatch

# %% both_receive_first
buffer = torch.empty(4)
dist.recv(buffer, 1 - rank)  # expect: collective-mismatch
dist.send(torch.ones(4), 1 - rank)

# %% exchange_in_turn slow
buffer = torch.empty(4)
if rank == 0:
    dist.send(torch.ones(4), 1)
    dist.recv(buffer, 1)
else:
    dist.recv(buffer, 0)
    dist.send(torch.ones(4), 0)

# %% batched_exchange slow
operations = [
    dist.P2POp(dist.irecv, torch.empty(4), 1 - rank),
    dist.P2POp(dist.isend, torch.ones(4), 1 - rank),
]
for work in dist.batch_isend_irecv(operations):
    work.wait()

# %% send_without_receive slow
if rank == 0:
    dist.send(torch.ones(4), 1)  # expect: collective-mismatch

# %% objects_and_roots slow
names = [None] * world
dist.all_gather_object(names, "rank" * (rank + 1))
box = [{"seed": 1} if rank == 0 else None]
dist.broadcast_object_list(box, 0)
dist.gather(torch.ones(2), [torch.empty(2) for _ in range(world)] if rank == 0 else None)
dist.scatter(torch.empty(2), [torch.ones(2) for _ in range(world)] if rank == 0 else None)

# %% uneven_shards_gathered slow
print(sharded(mesh, 0, 5, 3).full_tensor())

# %% uneven_shards_wrapped slow
y = DTensor.from_local(sharded(mesh, 0, 5, 3).to_local(), mesh, [Shard(0)])
print(y.full_tensor())  # expect: collective-mismatch

# %% checkpoint_on_one_rank slow
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

model, options = fully_shard(mlp(), mesh=mesh), StateDictOptions(full_state_dict=True)
if rank == 0:
    get_model_state_dict(model, options=options)  # expect: collective-mismatch

# %% distributed_checkpoint_on_one_rank slow
import torch.distributed.checkpoint as dcp

if rank == 0:
    dcp.save({"x": x}, checkpoint_id="saved")  # expect: collective-mismatch
dist.barrier()

# %% one_group_logs ranks=4 slow
mesh = grid()
y = sharded(mesh["tp"], 0, 4, 8)
if mesh["dp"].get_local_rank() == 0:
    print(y.full_tensor())
dist.barrier()

# %% wrong_axis_logs ranks=4 slow
mesh = grid()
y = sharded(mesh["tp"], 0, 4, 8)
if mesh["tp"].get_local_rank() == 0:
    print(y.full_tensor())  # expect: collective-mismatch "all_gather on `tp`"
dist.barrier()

# %% last_rank_of_many ranks=16 slow
if rank != world - 1:
    dist.all_reduce(torch.ones(1))  # expect: collective-mismatch "rank 15"


# %% branch_on_a_reduced_flag
def should_save():
    flag = torch.tensor(int(rank == 0))
    dist.all_reduce(flag, dist.ReduceOp.MAX)
    return bool(flag.item())


saves = should_save()
if saves:
    print(x.full_tensor())

# %% branch_on_a_reduced_loss slow
total = torch.tensor(4.0 * rank)
dist.all_reduce(total)
mean = total.item() / world
improved = mean < 1
if improved:
    dist.barrier()

# %% padded_to_the_longest slow
longest = torch.tensor(2 + rank)
dist.all_reduce(longest, dist.ReduceOp.MAX)
padded = torch.zeros(int(longest))
dist.all_gather([torch.empty_like(padded) for _ in range(world)], padded)

# %% best_model_saved_on_one_rank slow
model, best = parallel_mlp(mesh), float("inf")
loss = model(torch.randn(4, 8)).square().mean()
if loss.item() < best and rank == 0:
    print(model[0].weight.full_tensor())  # expect: collective-mismatch

# %% ring_of_sends ranks=4 slow
dist.send(torch.ones(4), (rank + 1) % world)  # expect: collective-mismatch
dist.recv(torch.empty(4), (rank - 1) % world)

# %% producer_and_trainer slow
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
if rank == 0:
    for _ in range(5):
        dist.send(torch.randn(4, 8), 1)
if rank == 1:
    for _ in range(5):
        batch = torch.empty(4, 8)
        dist.recv(batch, 0)
        model(batch).sum().backward()
        optimizer.step()

# %% evaluation_loop_on_one_rank slow
model = fully_shard(mlp(), mesh=mesh)
if rank == 0:
    with torch.no_grad():
        for _ in range(20):
            model(torch.randn(4, 8))  # expect: collective-mismatch
dist.barrier()

# %% uneven_all_to_all slow
counts = torch.tensor([1 + rank, 2 + rank])
incoming = torch.empty_like(counts)
dist.all_to_all_single(incoming, counts)
received = torch.empty(int(incoming.sum()), 8)
dist.all_to_all_single(received, torch.ones(3 + 2 * rank, 8), incoming.tolist(), counts.tolist())

# %% checkpoint_on_all_ranks slow
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

model = fully_shard(mlp(), mesh=mesh)
dcp.save(get_model_state_dict(model), checkpoint_id="saved")
options = StateDictOptions(full_state_dict=True, cpu_offload=True)
state = get_model_state_dict(model, options=options)
if rank == 0:
    torch.save(state, "model.pt")

# %% gathers_in_another_order slow
a, b = sharded(mesh, 0, 4, 8), sharded(mesh, 0, 6, 8)
for tensor in (a, b) if rank == 0 else (b, a):
    tensor.full_tensor()  # expect: collective-mismatch

# %% placements_by_rank slow
y = DTensor.from_local(torch.ones(4, 8), mesh, [Partial() if rank else Shard(0)])
y.full_tensor()  # expect: collective-mismatch

# %% layer_skipped_on_one_rank slow
layers = [fully_shard(nn.Linear(8, 8), mesh=mesh) for _ in range(3)]
h = torch.randn(4, 8)
for index, layer in enumerate(layers):
    if index != 1 or rank == 0:
        h = layer(h)  # expect: collective-mismatch
h.sum().backward()

# %% step_skipped_on_own_loss slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for batch in torch.ones(3, 4, 8) * rank:
    if batch.sum() == 0:
        continue
    model(batch).sum().backward()  # expect: collective-mismatch
    optimizer.step()
dist.barrier()

# %% cycle_of_three_groups ranks=3
pairs = [dist.new_group([at, (at + 1) % 3]) for at in range(3)]
dist.all_reduce(torch.ones(1), group=pairs[rank])  # expect: collective-mismatch
dist.all_reduce(torch.ones(1), group=pairs[rank - 1])

# %% group_made_by_its_members_only ranks=3 slow
if rank < 2:
    first = dist.new_group([0, 1])
everybody = dist.new_group([0, 1, 2])
dist.all_reduce(torch.ones(1), group=everybody)  # expect: collective-mismatch

# %% message_dtypes slow
if rank == 0:
    dist.send(torch.ones(4, dtype=torch.int32), 1)  # expect: collective-mismatch "i32"
else:
    dist.recv(torch.empty(4), 0)

# %% tags_that_differ slow
if rank == 0:
    dist.send(torch.ones(4), 1, tag=1)  # expect: collective-mismatch
else:
    dist.recv(torch.empty(4), 0, tag=2)

# %% hang_after_a_true_count slow
count = torch.tensor(rank + 1)
dist.all_reduce(count)
if count.item() % 2 == rank:
    dist.barrier()  # expect: collective-mismatch
