from header import *

x = torch.full((8,), float(rank))

# %% handle_dropped slow
dist.all_reduce(x, async_op=True)
print(x.sum())  # expect: missing-wait "`x` is used before its all_reduce"

# %% large_gather_read_early slow
shard, whole = torch.ones(1024, 1024), torch.empty(1024 * world, 1024)
work = dist.all_gather_into_tensor(whole, shard, async_op=True)
y = shard @ shard
z = whole @ y  # expect: missing-wait "`whole` is used"
work.wait()

# %% sent_buffer_reused slow
if rank == 0:
    work = dist.isend(x, 1)
    x.zero_()  # expect: missing-wait "`x` is changed before its send"
    work.wait()
else:
    dist.recv(x, 0)

# %% ring_reads_what_is_arriving slow
arriving = torch.empty(8)
ops = [dist.P2POp(dist.isend, x, 1 - rank), dist.P2POp(dist.irecv, arriving, 1 - rank)]
works = dist.batch_isend_irecv(ops)
y = x * 2
z = arriving + y  # expect: missing-wait "`arriving` is used before its recv"
for work in works:
    work.wait()

# %% correct_overlap
flat = torch.zeros(16)
flat[:8] = x
first = dist.all_reduce(flat[:8], async_op=True)
flat[8:] = x * 2
second = dist.all_reduce(flat[8:], async_op=True)
spare = torch.zeros_like(flat)
view = flat.view(2, 8)
first.wait()
flat[:8] /= world
second.wait()
print(view.sum())

y = x + 1
work = dist.all_reduce(y, async_op=True)
while not work.is_completed():
    pass
y /= world

z = x + 2
future = dist.all_reduce(z, async_op=True).get_future().then(lambda done: done.value()[0] / world)
future.wait()

w = x + 3
dist.all_reduce(w, async_op=True)
dist.barrier()
w /= world

work = dist.broadcast(x, 0, async_op=True)
if rank == 0:
    print(x.sum())
work.wait()

# %% futures
waited, unwaited = x.clone(), x.clone()
futures = [dist.all_reduce(waited, async_op=True).get_future()]
torch.futures.wait_all(futures)
print(waited / world)
dist.all_reduce(x, async_op=True).get_future().then(lambda done: done.value()[0] / world).wait()
future = dist.all_reduce(unwaited, async_op=True).get_future()
print(unwaited / world)  # expect: missing-wait "`unwaited` is used before its all_reduce"
