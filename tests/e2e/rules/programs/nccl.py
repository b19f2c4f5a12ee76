import os

import torch
import torch.distributed as dist

rank, world = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
after, before = (rank + 1) % world, (rank - 1) % world
torch.cuda.set_device(rank % 8)


def ones(*shape, **options):
    return torch.ones(*shape, device="cuda", **options)


def refused(error, text, call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except error as raised:
        assert text in str(raised), raised
    else:
        raise AssertionError(f"not refused: {text}")


# %% refusals
dist.init_process_group("nccl")
Op = dist.ReduceOp
refused(RuntimeError, "device type cpu", dist.all_reduce, torch.ones(2))
refused(RuntimeError, "device type cpu", dist.broadcast, ones(2).cpu(), 0)
refused(RuntimeError, "device type cpu", dist.isend, torch.ones(2), after)
refused(ValueError, "contiguous", dist.broadcast, ones(4, 2).T, 0)
refused(ValueError, "contiguous", dist.all_gather_into_tensor, ones(4, 4), ones(4, 2).T)
refused(ValueError, "contiguous", dist.all_to_all_single, ones(2, 4), ones(4, 2).T)
refused(ValueError, "non-overlapping and dense", dist.isend, ones(4, 4)[:, :2], after)
refused(TypeError, "Short", dist.all_reduce, ones(2, dtype=torch.int16))
refused(ValueError, "BOR", dist.all_reduce, ones(2, dtype=torch.int32), Op.BOR)
refused(TypeError, "AVG with boolean", dist.all_reduce, ones(2, dtype=torch.bool), Op.AVG)
refused(RuntimeError, "recvAnysource", dist.recv, ones(2))
refused(ValueError, "world_size times", dist.all_gather_into_tensor, ones(5), ones(2))
refused(ValueError, "times world size", dist.reduce_scatter_tensor, ones(2), ones(5))
refused(RuntimeError, "Split sizes", dist.all_to_all_single, ones(4), ones(4), [2, 2], [1, 2])
refused(ValueError, "monitored_barrier", dist.monitored_barrier)
dist.all_reduce(ones(2, 3, 4, 4).contiguous(memory_format=torch.channels_last))
dist.all_reduce(ones(2, dtype=torch.complex64))
dist.all_reduce(torch.ones(2), group=dist.new_group(backend="gloo"))
dist.all_gather_object([None] * world, rank)

# %% host_tensor_with_the_default_backend slow
dist.init_process_group()
dist.all_reduce(torch.tensor([rank]))  # expect: runtime-error "device type cpu"

# %% receive_queued_behind_a_send
dist.init_process_group("nccl")
works = [dist.isend(ones(4), after), dist.irecv(ones(4), before)]  # expect: collective-mismatch
for work in works:
    work.wait()

# %% ring_of_receives ranks=4 slow
dist.init_process_group("nccl")
receiving = dist.irecv(ones(4), before)  # expect: collective-mismatch
dist.isend(ones(4), after).wait()
receiving.wait()

# %% ring_in_turns ranks=4 slow
dist.init_process_group("nccl", device_id=torch.device("cuda", rank))
arrived = ones(4)
for sends in (rank % 2 == 0, rank % 2 == 1):
    dist.send(ones(4) * rank, after) if sends else dist.recv(arrived, before)
assert arrived.tolist() == [before] * 4

# %% ring_in_a_batch ranks=4 slow
dist.init_process_group("nccl")
arrived = ones(4)
batch = [dist.P2POp(dist.isend, ones(4) * rank, after), dist.P2POp(dist.irecv, arrived, before)]
for work in dist.batch_isend_irecv(batch):
    work.wait()
assert arrived.tolist() == [before] * 4

# %% two_batches slow
dist.init_process_group("nccl")
sends = [dist.P2POp(dist.isend, ones(4), after)]
sending = dist.batch_isend_irecv(sends)  # expect: collective-mismatch
receiving = dist.batch_isend_irecv([dist.P2POp(dist.irecv, ones(4), before)])
for work in sending + receiving:
    work.wait()

# %% groups_in_opposite_order slow
dist.init_process_group("nccl")
groups = [dist.new_group(), dist.new_group()]
for group in groups:
    dist.all_reduce(ones(1), group=group)
for group in groups[:: 1 - 2 * rank]:
    dist.all_reduce(ones(4), group=group)  # expect: collective-mismatch

# %% groups_in_opposite_order_without_waiting slow
dist.init_process_group("nccl")
groups = [dist.new_group(), dist.new_group()]
for group in groups:
    dist.all_reduce(ones(1), group=group)
works = [dist.all_reduce(ones(4), group=g, async_op=True) for g in groups[:: 1 - 2 * rank]]
for work in works:
    work.wait()

# %% host_goes_on_past_a_collective slow
dist.init_process_group("nccl")
on_host = dist.new_group(backend="gloo")
dist.all_reduce(ones(1))
for waits in (rank == 0, rank == 1):
    dist.barrier(on_host) if waits else dist.all_reduce(ones(4))

# %% tags_that_change_nothing slow
dist.init_process_group("nccl")
dist.send(ones(4), 1, tag=7) if rank == 0 else dist.recv(ones(4), 0)
