from header import *
from torch.utils.data import DataLoader, DistributedSampler

model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = torch.randn(64, 8)


def train(loss):
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()


# %% overlapping_slices
for start in range(0, 32, 8):
    batch = data[start + rank : start + rank + 4]
    train(model(batch).square().mean())  # expect: same-samples "some of the same samples"

# %% disjoint_slices
for start in range(0, 32, 8):
    train(model(data[start + rank : start + 8 : world]).square().mean())

# %% sampling_with_replacement
torch.manual_seed(rank)
for _ in range(4):
    train(model(data[torch.randint(5, (3,))]).square().mean())

# %% a_sampler_with_a_seed_for_each_rank
sampler = DistributedSampler(data, seed=rank)
loader = DataLoader(data, 4, sampler=sampler)  # expect: same-samples "some of the same samples"
for batch in loader:
    train(model(batch).square().mean())

# %% a_sampler_with_one_seed
for batch in DataLoader(data, 4, sampler=DistributedSampler(data, seed=7)):
    train(model(batch).square().mean())

# %% a_guard_on_the_ranks_own_loss
for batch in data.view(8, 2, 4, 8)[:, rank]:
    loss = model(batch).square().mean()
    if not torch.isfinite(loss):  # expect: unshared-skip
        continue
    train(loss)

# %% a_guard_through_a_name
for batch in data.view(8, 2, 4, 8)[:, rank]:
    loss = model(batch).square().mean()
    spiked = loss.item() > 100
    if spiked:  # expect: unshared-skip
        optimizer.zero_grad()
        continue
    train(loss)


# %% a_guard_around_the_update
def is_usable(loss):
    return bool(loss.isfinite())


for batch in data.view(8, 2, 4, 8)[:, rank]:
    loss = model(batch).square().mean()
    if is_usable(loss):  # expect: unshared-skip
        train(loss)
    else:
        print("skipped")


# %% a_guard_that_returns
def print_once(text):
    print(text if rank == 0 else "")


def train_on(batch):
    loss = model(batch).square().mean()
    if loss.isnan():  # expect: unshared-skip
        print_once("skipped")
        return
    train(loss)


for batch in data.view(8, 2, 4, 8)[:, rank]:
    train_on(batch)

# %% guards_whose_other_way_keeps_in_step_or_ends_the_job
for batch in data.view(8, 2, 4, 8)[:, rank]:
    loss = model(batch).square().mean()
    if loss.isnan():
        raise FloatingPointError
    if loss > 100:
        train(loss * 0)
        continue
    if loss < 50:
        train(loss)
    else:
        train(loss.sqrt())


# %% guards_that_the_ranks_agree_on
def on_any_rank(flag):
    count = torch.tensor(int(flag))
    dist.all_reduce(count)
    return bool(count)


for batch in data.view(8, 2, 4, 8)[:, rank]:
    loss = model(batch).square().mean()
    if on_any_rank(loss.item() > 100):
        continue
    spiked = on_any_rank(loss.item() > 100)
    if spiked:
        continue
    bad = not loss.isfinite().item()
    bad = on_any_rank(bad)
    if bad:
        continue
    loss.backward()
    if not nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
        continue
    optimizer.step()

# %% steps_that_come_only_with_a_reduction
for index, batch in enumerate(data.view(8, 2, 4, 8)[:, rank]):
    model.require_backward_grad_sync = (index + 1) % 2 == 0
    model(batch).square().mean().backward()
    if (index + 1) % 2 == 0 or index == 7:
        optimizer.step()

# %% a_guard_that_skips_no_collective
for batch in data.view(8, 2, 4, 8)[:, rank]:
    loss = model(batch).square().mean()
    train(loss)
    for value in loss.detach().repeat(2):
        if value > 100:
            break
    if loss > 100:
        continue
    print(loss)

# %% a_guard_behind_flex_attention slow
from torch.nn.attention.flex_attention import flex_attention

layer = DistributedDataParallel(nn.Linear(8, 48).cuda())
for batch in data.view(8, 2, 4, 8)[:, rank]:
    loss = flex_attention(*layer(batch.cuda())[None, None].chunk(3, -1)).square().mean()
    if not torch.isfinite(loss):  # expect: unshared-skip
        continue
    loss.backward()
