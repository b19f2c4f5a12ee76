from header import *

ranks = list(range(world))

# %% true_values ranks=3
counts = [torch.zeros(1, dtype=torch.int64) for _ in ranks]
dist.all_gather(counts, torch.tensor([rank * 2]))
assert torch.cat(counts).tolist() == [0, 2, 4]
mean = funcol.all_reduce(torch.tensor([float(rank)], dtype=torch.bfloat16), "avg", dist.group.WORLD)
assert mean.tolist() == [1]
whole = torch.arange(18.0).view(6, 3)
pieces = distribute_tensor(whole * (rank == 0), line("tp"), [Shard(0)])
assert pieces.redistribute(placements=[Shard(1)]).to_local().equal(whole[:, rank : rank + 1])
settings = [{"from": rank}]
dist.broadcast_object_list(settings, src=2)
assert settings == [{"from": 2}]
share = [None]
dist.scatter_object_list(share, ["a", "b", "c"] if rank == 1 else None, src=1)
assert share == ["abc"[rank]]

# %% gradients_are_averaged slow
model = DistributedDataParallel(nn.Linear(2, 1, bias=False))
model(torch.full((1, 2), float(rank))).sum().backward()
assert model.module.weight.grad.tolist() == [[0.5, 0.5]]

# %% receive_from_any_rank ranks=3 slow
if rank == 0:
    arrived = torch.zeros(1)
    assert {(dist.recv(arrived), arrived.item()) for _ in range(2)} == {(1, 10), (2, 20)}
else:
    dist.send(torch.tensor([10.0 * rank]), 0)

# %% work_on_a_buffer_while_a_part_arrives slow
buffer = torch.zeros(2, 4)
receiving = dist.irecv(buffer[1], 1 - rank)
buffer[0] += rank + 1
assert not receiving.is_completed() or rank
dist.send(buffer[0].clone(), 1 - rank)
receiving.wait()
assert buffer[1].tolist() == [2 - rank] * 4

# %% polling slow
total = torch.tensor([rank + 1])
work = dist.all_reduce(total, async_op=True)
while not work.is_completed():
    pass
assert total.tolist() == [3]
twice = torch.tensor([2 * rank + 2])
assert dist.all_reduce(twice, async_op=True).get_future().wait()[0].tolist() == [6]

# %% store ranks=3 slow
store = dist.TCPStore("localhost", 29501, world, rank == 0)
store.set(f"port{rank}", str(8000 + rank))
assert [store.get(f"port{other}") for other in ranks] == [b"8000", b"8001", b"8002"]
store.add("ready", 1)
dist.barrier()
assert store.add("ready", 0) == world

# %% files_of_every_rank ranks=3 slow
import os

os.makedirs("parts", exist_ok=True)
torch.save(torch.tensor(rank), f"parts/{rank}.pt")
dist.barrier()
assert [torch.load(f"parts/{name}").item() for name in sorted(os.listdir("parts"))] == ranks

# %% checkpoint_of_all_shards slow
import torch.distributed.checkpoint as dcp

saved = distribute_tensor(torch.arange(8), line("dp"), [Shard(0)])
dcp.save({"counts": saved}, checkpoint_id="saved")
loaded = {"counts": torch.zeros(8, dtype=torch.int64)}
dcp.load(loaded, checkpoint_id="saved")
assert loaded["counts"].tolist() == list(range(8))

# %% error_after_true_values slow
total = torch.tensor(rank + 1)
dist.all_reduce(total)
assert total.item() == 2  # expect: runtime-error

# %% mirrored_ranks ranks=64 slow
import torch.distributed.checkpoint as dcp

mesh = init_device_mesh("cpu", (4, 4, 4), mesh_dim_names=("a", "b", "c"))
shape = [(2, 3) if mesh["c"].get_local_rank() == 0 else None]
dist.broadcast_object_list(shape, group=mesh["c"].get_group(), group_src=0)
sent = torch.tensor([1 + rank % 2] * 4)
arrived = torch.empty_like(sent)
dist.all_to_all_single(arrived, sent, group=mesh["b"].get_group())
tokens = torch.empty(int(arrived.sum()), *shape[0])
dist.all_to_all_single(
    tokens,
    torch.ones(int(sent.sum()), 2, 3),
    arrived.tolist(),
    sent.tolist(),
    group=mesh["b"].get_group(),
)
state = {"weight": sharded(mesh["a"], 0, 8, 8), "step": torch.tensor(3)}
dcp.save(state, checkpoint_id="saved")
dcp.load(state, checkpoint_id="saved")

# %% all_ranks_when_mirrors_will_not_do ranks=12 slow
total = torch.tensor(rank)
dist.all_reduce(total)
assert total.item() == sum(ranks)

# %% ring_with_a_gradient_reduction slow
model = DistributedDataParallel(nn.Linear(8, 8))
hidden = model(torch.randn(8, 8).chunk(world)[rank])
other = torch.empty_like(hidden)
for work in [dist.isend(hidden.detach(), 1 - rank), dist.irecv(other, 1 - rank)]:
    work.wait()
(hidden @ other.T).softmax(-1).square().mean().backward()
step(*model.parameters())

# %% ring_without_a_gradient_reduction
model = nn.Linear(8, 8)
hidden = model(torch.randn(8, 8).chunk(world)[rank])  # expect: wrong-gradient
other = torch.empty_like(hidden)
for work in [dist.isend(hidden.detach(), 1 - rank), dist.irecv(other, 1 - rank)]:
    work.wait()
(hidden @ other.T).softmax(-1).square().mean().backward()
step(*model.parameters())
