from header import *

mesh = line("tp")
table = sharded(mesh, 0, 8, 4)

# %% assigned_row slow
table[0] = replicated(mesh, 4)  # expect: lost-write
print(table.full_tensor())

# %% assigned_slice slow
table[2:5] = replicated(mesh, 3, 4)  # expect: lost-write
print(table.full_tensor())

# %% augmented_slice slow
table[:3] *= 2  # expect: lost-write
print(table.full_tensor())

# %% named_view
rows = table.narrow(0, 0, 3)
rows.fill_(1.0)  # expect: lost-write
print(table.full_tensor())

# %% padding_row_of_an_embedding slow
layer = parallelize_module(nn.Embedding(8, 4), mesh, RowwiseParallel(input_layouts=Replicate()))
layer.weight.data[0].zero_()  # expect: lost-write
layer(torch.arange(4))

# %% initialised_halves slow
layer = fully_shard(nn.Linear(4, 8), mesh=mesh)
nn.init.zeros_(layer.weight[:4])  # expect: lost-write
layer(torch.randn(2, 4))

# %% chunks slow
first, second = table.chunk(2)
second.mul_(0.5)  # expect: lost-write
print(table.full_tensor())

# %% gradient_rows slow
weight = nn.Parameter(table)
weight.square().sum().backward()
weight.grad[:2].zero_()  # expect: lost-write
step(weight)

# %% full_tensor_dropped slow
table.full_tensor().clamp_(-1, 1)  # expect: lost-write
print(table.sum())

# %% writes_that_arrive slow
table[:, :2].zero_()
table[:, 3].fill_(1.0)
table.to_local()[0] = 2.0
table.mul_(2).clamp_(-1, 1)
table.copy_(replicated(mesh, 8, 4))
whole = replicated(mesh, 8, 4)
whole[:3].zero_()
print(table.full_tensor(), whole)

# %% copy_is_used
whole = table.full_tensor()
whole[:3] = 0
table.copy_(distribute_tensor(whole, mesh, [Shard(0)]))
print(table.full_tensor())

# %% slice_is_the_result slow
rows = (table * 2)[:3]
rows.relu_()
print(rows.full_tensor())

# %% masks_and_indices slow
mask = distribute_tensor(torch.randn(8, 4) > 0, mesh, [Shard(0)])
table.masked_fill_(mask, 0.0)
table.add_(replicated(mesh, 8, 4)).add_(sharded(mesh, 1, 8, 4))
table.T.mul_(2)
table.view(32).abs_()
print(table.full_tensor())

# %% diagonal slow
table[:4].diagonal().zero_()  # expect: lost-write
print(table.full_tensor())

# %% write_to_a_redistributed_tensor slow
table.redistribute(placements=[Replicate()]).mul_(0)  # expect: lost-write
print(table.full_tensor())

# %% rows_in_a_loop slow
for index in range(3):
    table[index].copy_(replicated(mesh, 4))  # expect: lost-write
print(table.full_tensor())

# %% initialised_and_never_used slow
layer = parallelize_module(nn.Linear(4, 8), mesh, ColwiseParallel())
with torch.no_grad():
    layer.bias[4:].fill_(1.0)  # expect: lost-write

# %% shard_of_a_slice slow
table[:2].to_local().zero_()  # expect: lost-write
print(table.full_tensor())
