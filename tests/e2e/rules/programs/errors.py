from header import *

mesh = line("tp")
x = sharded(mesh, 0, 4, 8)

# %% mask_made_in_forward slow
mask = torch.ones(4, 8, dtype=torch.bool).tril()
x.masked_fill(mask, 0)  # expect: mixed-tensor "`mask` is a plain tensor"

# %% layer_left_out_of_the_plan slow
nn.LayerNorm(8)(x)  # expect: mixed-tensor "weight"

# %% plain_targets slow
F.cross_entropy(x, torch.randint(8, (4,)))  # expect: mixed-tensor

# %% plain_input_of_a_distributed_module slow
distribute_module(nn.Linear(8, 8), mesh)(torch.randn(4, 8))  # expect: mixed-tensor

# %% clipping_plain_and_distributed slow
model = nn.Sequential(nn.LayerNorm(8), parallel_mlp(mesh))
model(torch.randn(4, 8)).sum().backward()
nn.utils.clip_grad_norm_(model.parameters(), 1.0)  # expect: mixed-tensor

# %% plain_checkpoint_loaded slow
layer = parallelize_module(nn.Linear(8, 8), mesh, ColwiseParallel())
layer.load_state_dict(nn.Linear(8, 8).state_dict())  # expect: mixed-tensor

# %% plain_tangent slow
(x.requires_grad_() * x).backward(torch.ones(4, 8))  # expect: mixed-tensor

# %% all_heads_of_a_local_tensor slow
n_heads, head_dim = 4, 4
q = parallelize_module(nn.Linear(8, 16), mesh, ColwiseParallel())(torch.randn(2, 6, 8))
q.view(2, 6, n_heads, head_dim)  # expect: bad-view "asks for 4 heads"

# %% heads_by_reshape slow
n_heads = 3
q = parallelize_module(nn.Linear(8, 12), mesh, ColwiseParallel())(torch.randn(2, 6, 8))
q.reshape(2, 6, n_heads // world, 4)  # expect: bad-view "3 heads do not divide over tp=2"

# %% heads_by_unflatten slow
head_dim = 4
q = parallelize_module(nn.Linear(8, 12), mesh, ColwiseParallel())(torch.randn(2, 6, 8))
q.unflatten(-1, (-1, head_dim))  # expect: bad-view "3 heads do not divide over tp=2"

# %% heads_of_a_dtensor
kv_heads = 3
sharded(mesh, 2, 2, 6, 12).view(2, 6, kv_heads, 4)  # expect: bad-view "3 KV heads do not divide"

# %% width_after_attention slow
q = parallelize_module(nn.Linear(8, 16), mesh, ColwiseParallel())(torch.randn(2, 6, 8))
q = q.view(2, 6, -1, 4).transpose(1, 2)
y = F.scaled_dot_product_attention(q, q, q).transpose(1, 2).contiguous()
y.view(2, 6, 16)  # expect: bad-view

# %% heads_swallowed_by_minus_one slow
head_dim = 4
k = parallelize_module(nn.Linear(8, 12), mesh, ColwiseParallel())(torch.randn(2, 6, 8))
k.view(2, 6, -1, head_dim)  # expect: bad-view

# %% view_that_never_fits slow
x.view(5, 7)  # expect: runtime-error

# %% local_view_that_never_fits slow
x.to_local().view(5, 7)  # expect: runtime-error

# %% two_axes_of_one_mesh ranks=4 slow
mesh = grid()
sharded(mesh["dp"], 0, 4, 8) + sharded(mesh["tp"], 0, 4, 8)  # expect: mesh-mismatch

# %% redistributed_to_another_mesh ranks=4 slow
mesh = grid()
y = sharded(mesh["tp"], 0, 4, 8)
y.redistribute(mesh, [Replicate(), Replicate()])  # expect: mesh-mismatch

# %% builtin_without_a_rule slow
torch.histogram(x, 4)  # expect: no-sharding-rule

# %% raised_on_one_rank slow
if rank == 1:
    raise ValueError("no data")  # expect: runtime-error "ValueError: no data"
dist.barrier()

# %% plan_with_a_parameter_name slow
plan = {"0.weight": ColwiseParallel()}  # expect: unused-plan
parallelize_module(mlp(), mesh, plan)

# %% plan_with_computed_keys slow
model = nn.ModuleDict({"layers": nn.ModuleList([mlp(), mlp()])})
plan = {f"layer.{index}.0": ColwiseParallel() for index in range(2)}
parallelize_module(model, mesh, plan)  # expect: unused-plan

# %% plan_for_several_kinds_of_layers slow
for block in (nn.ModuleDict({"dense": mlp()}), nn.ModuleDict({"sparse": mlp()})):
    parallelize_module(block, mesh, {"dense.0": ColwiseParallel(), "sparse.0": ColwiseParallel()})

# %% large_gather slow
y = sharded(mesh, 1, 2, 1024, 512)
y.softmax(1)  # expect: implicit-collective "all_gather on `tp`: 4 MiB a step"

# %% large_sum_in_backward slow
weight = nn.Parameter(replicated(mesh, 1024, 1024))
(sharded(mesh, 0, 4, 1024) @ weight).sum().backward()
torch.optim.AdamW([weight]).step()  # expect: implicit-collective
