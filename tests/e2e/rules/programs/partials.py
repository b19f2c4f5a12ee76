from header import *

mesh = line("tp")
x, w = sharded(mesh, 1, 4, 8), sharded(mesh, 0, 8, 4)

# %% reads
print(x.mean().item())  # expect: partial-escape
print(x.max().item())  # expect: partial-escape
print(float((x @ w)[0, 0]))  # expect: partial-escape
print(f"{x.norm().item():.3f}")  # expect: partial-escape
print((x > 0).sum().item())  # expect: partial-escape

# %% reads_of_whole_values slow
print(x.mean().full_tensor().item(), x.sum(), x.to_local().sum().item())
print(x.sum().redistribute(placements=[Replicate()]).to_local().item())
print(x.square().sum().sqrt().item(), replicated(mesh, 4).sum().item())

# %% branch_on_a_partial slow
if x.abs().sum():  # expect: partial-escape
    print("not empty")

# %% local_term_read slow
print((x @ w).to_local().tolist())  # expect: partial-escape

# %% local_mean_read slow
print(x.mean().to_local().item())  # expect: partial-escape

# %% local_term_summed_by_hand slow
term = x.sum().to_local()
dist.all_reduce(term)
print(term.item())

# %% numbers_summed_by_hand slow
total = torch.tensor(x.sum().to_local().item())
dist.all_reduce(total)
print(total.item())

# %% activation_of_a_local_term slow
y = (x @ w).to_local().relu()  # expect: partial-escape "`relu`"
print(DTensor.from_local(y, mesh, [Partial()]).full_tensor())

# %% product_of_local_terms slow
y = (x @ w).to_local()
y = y * y  # expect: partial-escape
print(DTensor.from_local(y, mesh, [Partial()]).full_tensor())

# %% linear_in_a_local_term slow
y = (2 * (x @ w).to_local()).to(torch.bfloat16).T.float() @ torch.randn(4, 4)
print(DTensor.from_local(y, mesh, [Partial()]).full_tensor().relu())

# %% term_declared_replicated
y = x.to_local() @ w.to_local()
print(DTensor.from_local(y, mesh, [Replicate()]).full_tensor())  # expect: partial-escape

# %% term_declared_sharded slow
y = x.to_local() @ w.to_local()
print(DTensor.from_local(y, mesh, [Shard(0)]).full_tensor())  # expect: partial-escape

# %% sum_declared_partial slow
y = x.to_local() @ w.to_local()
dist.all_reduce(y)
print(DTensor.from_local(y, mesh, [Partial()]).full_tensor())  # expect: partial-escape

# %% replica_declared_partial slow
y = replicated(mesh, 4, 4).to_local() * 2
print(DTensor.from_local(y, mesh, [Partial()]).full_tensor())  # expect: partial-escape

# %% full_tensor_summed_again
total = x.square().sum().full_tensor()
dist.all_reduce(total)  # expect: partial-escape "already complete"
print(total.item())

# %% row_parallel_output_summed_again slow
y = parallel_mlp(mesh)(torch.randn(4, 8)).detach()
dist.all_reduce(y)  # expect: partial-escape
print(y)

# %% row_parallel_output_left_partial slow
plan = {"0": ColwiseParallel(), "2": RowwiseParallel(output_layouts=Partial())}
y = parallelize_module(mlp(), mesh, plan)(torch.randn(4, 8))
print(F.layer_norm(y, (8,)))  # expect: partial-escape

# %% constant_added_to_a_term slow
y = (x @ w).to_local() + 1.0  # expect: partial-escape
print(DTensor.from_local(y, mesh, [Partial()]).full_tensor())

# %% new_bias_added_to_a_term slow
y = x.to_local() @ w.to_local() + torch.ones(4)  # expect: partial-escape
dist.all_reduce(y)
print(y)

# %% counts_declared_partial slow
count = DTensor.from_local(torch.tensor(4.0), mesh, [Partial()])
mean = DTensor.from_local(x.to_local().mean(), mesh, [Partial("avg")])
print(count.full_tensor().item(), mean.full_tensor().item())

# %% gradient_norm_of_one_parameter slow
model = parallel_mlp(mesh)
model(torch.randn(4, 8)).sum().backward()
print(model[0].weight.grad.norm().item())  # expect: partial-escape

# %% loss_of_a_sharded_batch slow
model = distribute_module(mlp(), mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
running = 0.0
for _ in range(20):
    loss = model(sharded(mesh, 0, 4, 8)).square().mean()
    loss.backward()
    optimizer.step()
    running += loss.detach().item()  # expect: partial-escape

# %% local_map_hides_a_sum slow
product = local_map(torch.mm, [Replicate()], ([Shard(1)], [Shard(0)]), device_mesh=mesh)
print(product(x, w).full_tensor())  # expect: partial-escape

# %% einsum_term slow
y = torch.einsum("bi,io->bo", x.to_local(), w.to_local())
print(y.softmax(-1))  # expect: partial-escape

# %% convolution_over_channel_shards slow
images, kernel = sharded(mesh, 1, 2, 4, 5, 5), sharded(mesh, 1, 3, 4, 3, 3)
bias = replicated(mesh, 3).to_local()
y = F.conv2d(images.to_local(), kernel.to_local(), bias)  # expect: partial-escape
print(DTensor.from_local(y, mesh, [Partial()]).full_tensor())

# %% two_axes ranks=4 slow
mesh = grid()
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0), Shard(1)])
half = x.sum().redistribute(placements=[Partial(), Replicate()])
print(half.item())  # expect: partial-escape "pending on `dp`"

# %% sums_for_a_mean_of_means slow
loss = (x @ w).full_tensor().square().mean()
totals = torch.stack([loss * 4, torch.tensor(4.0)])
dist.all_reduce(totals)
total, count = totals.tolist()
print(total / count)


# %% average_in_a_helper slow
def average(value):
    value = value.detach().clone()
    dist.all_reduce(value)
    return value.item() / world


print(average(parallel_mlp(mesh)(torch.randn(4, 8)).square().mean()))

# %% own_share_by_name slow
local_total = x.sum().to_local().item()
print(local_total)

# %% norm_by_hand slow
squares = x.norm().to_local() ** 2
dist.all_reduce(squares)
print(squares.sqrt().item())

# %% terms_stacked slow
y = (x.to_local() @ w.to_local()).unsqueeze(0)
print(DTensor.from_local(y, mesh, [Shard(0)]).sum(0).full_tensor())

# %% sum_declared_as_an_average slow
y = x.to_local() @ w.to_local()
print(DTensor.from_local(y * world, mesh, [Partial("avg")]).full_tensor())

# %% local_mean_declared_replicated slow
mean = DTensor.from_local(x.to_local().mean(), mesh, [Replicate()])  # expect: partial-escape
print(mean.item())

# %% bias_in_local_map slow
inputs = ([Shard(1)], [Shard(1)], [Replicate()])
linear = local_map(F.linear, [Partial()], inputs, device_mesh=mesh)
y = linear(x, sharded(mesh, 1, 4, 8), replicated(mesh, 4))  # expect: partial-escape
print(y.full_tensor())

# %% regulariser_added_to_each_term slow
gain = replicated(mesh, 4).to_local()
loss = x.to_local().square().sum() + gain.square().sum()  # expect: partial-escape
print(DTensor.from_local(loss, mesh, [Partial()]).full_tensor())

# %% data_parallel_term_with_a_shared_part slow
gain = replicated(mesh, 4).to_local()
loss = x.to_local().square().mean() + gain.square().sum()
print(DTensor.from_local(loss, mesh, [Partial("avg")]).full_tensor())
print(DTensor.from_local(loss / world, mesh, [Partial()]).full_tensor())
