from header import *

mesh = line("tp")

# %% functional_norm_on_sequence_shards slow
weight, bias = nn.Parameter(replicated(mesh, 8)), nn.Parameter(replicated(mesh, 8))
x = sharded(mesh, 1, 2, 4, 8)
w = weight.to_local()  # expect: wrong-gradient "`weight` gets a different gradient on each `tp`"
b = bias.to_local(grad_placements=[Partial()])
y = DTensor.from_local(F.layer_norm(x.to_local(), (8,), w, b), mesh, [Shard(1)])
y.full_tensor().square().mean().backward()

# %% full_tensor_on_own_batch
weight = nn.Parameter(sharded(mesh, 0, 8, 8))
batch = torch.randn(world, 4, 8)[rank]
whole = weight.full_tensor()  # expect: wrong-gradient
F.linear(batch, whole).square().mean().backward()
step(weight)

# %% full_tensor_on_own_batch_declared slow
weight = nn.Parameter(sharded(mesh, 0, 8, 8))
batch = torch.randn(world, 4, 8)[rank]
F.linear(batch, weight.full_tensor(grad_placements=[Partial("avg")])).square().mean().backward()
step(weight)

# %% column_parallel_input slow
x = replicated(mesh, 4, 8).requires_grad_()
weight = nn.Parameter(sharded(mesh, 0, 16, 8))
y = F.linear(x.to_local(), weight.to_local())  # expect: wrong-gradient "`x`"
DTensor.from_local(y, mesh, [Shard(1)]).tanh().sum().backward()

# %% column_parallel_input_declared slow
x = replicated(mesh, 4, 8).requires_grad_()
weight = nn.Parameter(sharded(mesh, 0, 16, 8))
y = F.linear(x.to_local(grad_placements=[Partial()]), weight.to_local())
DTensor.from_local(y, mesh, [Shard(1)]).tanh().sum().backward()

# %% replicas_all_the_way slow
weight, x = nn.Parameter(replicated(mesh, 8, 8)), replicated(mesh, 4, 8)
y = DTensor.from_local(F.linear(x.to_local(), weight.to_local()).relu(), mesh, [Replicate()])
(y @ nn.Parameter(sharded(mesh, 1, 8, 8))).full_tensor().square().sum().backward()

# %% partial_declared_for_replicas slow
weight, x = nn.Parameter(replicated(mesh, 8)), replicated(mesh, 4, 8)
w = weight.to_local(grad_placements=[Partial()])  # expect: partial-escape "already complete"
DTensor.from_local(x.to_local() * w, mesh, [Replicate()]).square().sum().backward()
step(weight)

# %% local_map_default
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
scale = local_map(torch.mul, [Shard(0)], ([Shard(0)], [Replicate()]), device_mesh=mesh)
y = scale(x, gain)  # expect: wrong-gradient "`gain`"
y.square().sum().full_tensor().backward()

# %% local_map_declared
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
inputs, gradients = ([Shard(0)], [Replicate()]), ([Shard(0)], [Partial()])
scale = local_map(torch.mul, [Shard(0)], inputs, gradients, device_mesh=mesh)
scale(x, gain).square().sum().full_tensor().backward()
step(gain)


# %% autograd_kernel slow
class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gain):
        ctx.save_for_backward(x, gain)
        return x * gain

    @staticmethod
    def backward(ctx, grad):
        x, gain = ctx.saved_tensors
        return grad * gain, (grad * x).reshape(-1, 8).sum(0)


gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 1, 2, 4, 8)
y = Scale.apply(x.to_local(), gain.to_local())  # expect: wrong-gradient
DTensor.from_local(y, mesh, [Shard(1)]).sum().backward()


# %% custom_op_kernel slow
@torch.library.custom_op("demo::scale", mutates_args=())
def scale(x: torch.Tensor, gain: torch.Tensor) -> torch.Tensor:
    return x * gain


@torch.library.custom_op("demo::scale_backward", mutates_args=())
def scale_backward(grad: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return (grad * x).sum(0)


scale.register_autograd(
    lambda ctx, grad: (None, scale_backward(grad, *ctx.saved_tensors)),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
)
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
y = scale(x.to_local(), gain.to_local())  # expect: wrong-gradient
DTensor.from_local(y, mesh, [Shard(0)]).square().sum().backward()

# %% bias_on_shards slow
bias, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
y = F.gelu(x.to_local() + bias.to_local())  # expect: wrong-gradient
DTensor.from_local(y, mesh, [Shard(0)]).mean().backward()

# %% summed_by_hand_afterwards
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
DTensor.from_local(x.to_local() * gain.to_local(), mesh, [Shard(0)]).square().sum().backward()
dist.all_reduce(gain.grad.to_local())
step(gain)

# %% summed_in_a_hook slow
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
local = gain.to_local()
local.register_hook(lambda grad: funcol.all_reduce(grad, "sum", mesh))
DTensor.from_local(x.to_local() * local, mesh, [Shard(0)]).square().sum().backward()
step(gain)

# %% frozen_gain slow
gain, x = replicated(mesh, 8), nn.Parameter(sharded(mesh, 0, 4, 8))
DTensor.from_local(x.to_local() * gain.to_local(), mesh, [Shard(0)]).square().sum().backward()

# %% own_slice_of_a_replica slow
table, x = nn.Parameter(replicated(mesh, 4, 8)), sharded(mesh, 0, 4, 8)
rows = table.to_local()[2 * rank : 2 * rank + 2]  # expect: wrong-gradient
DTensor.from_local(x.to_local() + rows, mesh, [Shard(0)]).square().sum().backward()

# %% embedding_of_token_shards slow
table = nn.Parameter(replicated(mesh, 16, 8))
tokens = distribute_tensor(torch.randint(16, (2, 4)), mesh, [Shard(1)])
y = F.embedding(tokens.to_local(), table.to_local())  # expect: wrong-gradient
DTensor.from_local(y, mesh, [Shard(1)]).square().sum().backward()


# %% plain_norm_between_sequence_parallel_layers
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(8), nn.Linear(8, 16), nn.Linear(16, 8)

    def forward(self, x):
        normed = self.norm(x)  # expect: wrong-gradient "norm.weight"
        return x + self.down(self.up(normed).relu())


plan = {
    "up": ColwiseParallel(input_layouts=Shard(1)),
    "down": RowwiseParallel(output_layouts=Shard(1)),
}
block = parallelize_module(Block(), mesh, plan)
block(torch.randn(2, 4, 8).chunk(world, 1)[rank]).square().sum().backward()
step(*block.parameters())

# %% sequence_parallel_norm slow
model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
plan = {
    "0": SequenceParallel(),
    "1": ColwiseParallel(input_layouts=Shard(1)),
    "3": RowwiseParallel(output_layouts=Shard(1)),
}
parallelize_module(model, mesh, plan)
model(torch.randn(2, 4, 8).chunk(world, 1)[rank]).square().sum().backward()
nn.utils.clip_grad_norm_(model.parameters(), 1.0)
step(*model.parameters())

# %% plain_norm_on_replicas
model = nn.Sequential(nn.LayerNorm(8), parallel_mlp(mesh), nn.RMSNorm(8), nn.Linear(8, 4))
F.cross_entropy(model(torch.randn(4, 8)), torch.randint(4, (4,))).backward()
step(*model.parameters())


# %% plain_norm_on_head_shards
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wo, self.q_norm = nn.Linear(8, 16), nn.Linear(16, 8), nn.RMSNorm(4)

    def forward(self, x):
        q = self.wq(x).view(2, 6, -1, 4).transpose(1, 2)
        q = self.q_norm(q)  # expect: wrong-gradient "q_norm.weight"
        return self.wo(F.scaled_dot_product_attention(q, q, q).transpose(1, 2).flatten(2))


model = parallelize_module(Attention(), mesh, {"wq": ColwiseParallel(), "wo": RowwiseParallel()})
model(torch.randn(2, 6, 8)).square().mean().backward()
step(*model.parameters())

# %% plain_slope_on_feature_shards slow
model = nn.Sequential(nn.Linear(8, 16), nn.PReLU(), nn.Linear(16, 8))
parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
model(torch.randn(4, 8)).square().mean().backward()  # expect: wrong-gradient "1.weight"
step(*model.parameters())


# %% plain_scalar_on_attention_scores slow
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.wq, self.wo = nn.Linear(8, 16), nn.Linear(16, 8)
        self.temperature = nn.Parameter(torch.tensor(0.5))

    def forward(self, x):
        q = self.wq(x).view(2, 6, -1, 4).transpose(1, 2)
        scores = q @ q.transpose(-1, -2) * self.temperature  # expect: wrong-gradient
        return self.wo((scores.softmax(-1) @ q).transpose(1, 2).flatten(2))


model = parallelize_module(Attention(), mesh, {"wq": ColwiseParallel(), "wo": RowwiseParallel()})
model(torch.randn(2, 6, 8)).square().mean().backward()
step(*model.parameters())

# %% plain_head_on_sequence_shards slow
first = parallelize_module(nn.Embedding(16, 8), mesh, RowwiseParallel(
    input_layouts=Replicate(), output_layouts=Shard(1)))  # fmt: skip
head = nn.Linear(8, 4)
y = head(first(torch.randint(16, (2, 4))))  # expect: wrong-gradient
y.square().mean().backward()
step(*head.parameters())

# %% plain_norm_summed_by_hand slow
norm = nn.LayerNorm(8)
y = norm(sharded(mesh, 1, 2, 4, 8).to_local())
DTensor.from_local(y, mesh, [Shard(1)]).square().sum().backward()
for parameter in norm.parameters():
    dist.all_reduce(parameter.grad, group=mesh.get_group())
step(*norm.parameters())

# %% plain_norm_bias_forgotten slow
norm = nn.LayerNorm(8)
y = norm(sharded(mesh, 1, 2, 4, 8).to_local())  # expect: wrong-gradient "bias"
DTensor.from_local(y, mesh, [Shard(1)]).square().sum().backward()
dist.all_reduce(norm.weight.grad, group=mesh.get_group())
step(*norm.parameters())

# %% plain_parameter_wrapped_as_replica slow
gain = nn.Parameter(torch.ones(8))
y = sharded(mesh, 0, 4, 8) * DTensor.from_local(gain, mesh, [Replicate()])
y.square().sum().full_tensor().backward()
step(gain)

# %% loss_parallel
head = parallelize_module(nn.Linear(8, 16), mesh, ColwiseParallel(use_local_output=False))
model = nn.Sequential(nn.Embedding(16, 8), nn.LayerNorm(8), head)
tokens = torch.randint(16, (2, 4))
with loss_parallel():
    loss = F.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())
    loss.backward()
print(loss.item(), loss.full_tensor().item(), loss.to_local())
step(*model.parameters())

# %% checkpointed_kernel slow
from torch.utils.checkpoint import checkpoint


def kernel(x, gain):
    y = (x.to_local() * gain.to_local()).tanh()  # expect: wrong-gradient
    return DTensor.from_local(y, mesh, [Shard(0)])


gain = nn.Parameter(replicated(mesh, 8))
checkpoint(kernel, sharded(mesh, 0, 4, 8), gain, use_reentrant=False).sum().backward()

# %% in_a_training_loop_without_optimizer slow
gain = nn.Parameter(replicated(mesh, 8))
for _ in range(50):
    y = sharded(mesh, 0, 4, 8).to_local() * gain.to_local()  # expect: wrong-gradient
    DTensor.from_local(y, mesh, [Shard(0)]).square().sum().backward()
    with torch.no_grad():
        gain -= 0.1 * gain.grad
    gain.grad = None

# %% clipped_afterwards slow
gain, other = nn.Parameter(replicated(mesh, 8)), nn.Parameter(sharded(mesh, 0, 4, 8))
y = other.to_local() * gain.to_local()  # expect: wrong-gradient
loss = DTensor.from_local(y, mesh, [Shard(0)]).square().sum().full_tensor()
loss.backward()
nn.utils.clip_grad_norm_([gain, other], 1.0)
torch.optim.AdamW([gain, other]).step()
print(gain.full_tensor(), other.full_tensor())

# %% drift_is_printed_afterwards slow
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
y = x.to_local() * gain.to_local()  # expect: wrong-gradient
DTensor.from_local(y, mesh, [Shard(0)]).square().sum().backward()
step(gain)
copies = [torch.empty(8) for _ in range(world)]
dist.all_gather(copies, gain.detach().to_local())
print(copies)

# %% two_axes_one_declared ranks=4 slow
mesh = grid()
gain = nn.Parameter(replicated(mesh, 8))
x = distribute_tensor(torch.randn(2, 4, 8), mesh, [Shard(0), Shard(1)])
g = gain.to_local(grad_placements=[Replicate(), Partial()])  # expect: wrong-gradient "`dp` rank"
DTensor.from_local(x.to_local() * g, mesh, x.placements).square().sum().backward()

# %% fsdp_and_plain_norm ranks=4 slow
mesh = grid()
model = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))
plan = {"1": ColwiseParallel(input_layouts=Shard(1)), "3": RowwiseParallel(output_layouts=Shard(1))}
fully_shard(parallelize_module(model, mesh["tp"], plan), mesh=mesh["dp"])
x = distribute_tensor(torch.randn(2, 4, 8), mesh, [Shard(0), Shard(1)]).to_local()
model(x).square().mean().backward()  # expect: wrong-gradient "each `tp` rank"
step(*model.parameters())

# %% fsdp_and_plain_norm_on_replicas ranks=4 slow
mesh = grid()
model = nn.Sequential(nn.LayerNorm(8), parallel_mlp(mesh["tp"]), nn.LayerNorm(8))
fully_shard(model, mesh=mesh["dp"])
torch.manual_seed(mesh["dp"].get_local_rank())
model(torch.randn(4, 8)).square().mean().backward()
step(*model.parameters())

# %% large_tensors slow
gain = nn.Parameter(replicated(mesh, 2048, 2048))
x = sharded(mesh, 1, 2, 1024, 2048)
y = x.to_local() @ gain.to_local()  # expect: wrong-gradient
DTensor.from_local(y, mesh, [Shard(1)]).square().mean().backward()

# %% experts_on_their_own_tokens slow
experts = nn.Parameter(sharded(mesh, 0, 4, 8, 8))
tokens = sharded(mesh, 0, 4, 3, 8).requires_grad_()
y = torch.bmm(tokens.to_local(), experts.to_local())
DTensor.from_local(y, mesh, [Shard(0)]).square().sum().backward()
step(experts)

# %% gathered_and_cut_again slow
x = nn.Parameter(sharded(mesh, 0, 4, 8))
own = x.full_tensor().tanh().chunk(world)[rank]
DTensor.from_local(own, mesh, [Shard(0)]).square().sum().backward()

# %% gathered_keys slow
q, k = sharded(mesh, 0, 4, 8), nn.Parameter(sharded(mesh, 0, 4, 8))
keys = k.redistribute(placements=[Replicate()]).to_local()  # expect: wrong-gradient
y = (q.to_local() @ keys.T).softmax(-1)
DTensor.from_local(y, mesh, [Shard(0)]).square().sum().backward()

# %% plain_input_of_a_column_parallel_layer slow
x = torch.randn(4, 8, requires_grad=True)
parallel_mlp(mesh)(x).square().sum().backward()
print(x.grad)

# %% grouped_layer slow
weight, x = nn.Parameter(sharded(mesh, 0, 2, 4, 4)), sharded(mesh, 1, 3, 8)
y = (x.to_local() @ weight.to_local()[0]).relu()
DTensor.from_local(y, mesh, [Shard(1)]).sum().backward()

# %% convolution_on_batch_shards slow
kernel, x = nn.Parameter(replicated(mesh, 2, 3, 3, 3)), sharded(mesh, 0, 4, 3, 5, 5)
y = F.conv2d(x.to_local(), kernel.to_local())  # expect: wrong-gradient
DTensor.from_local(y, mesh, [Shard(0)]).square().sum().backward()

# %% gradient_of_a_partial_output slow
x, w = sharded(mesh, 1, 4, 8), nn.Parameter(sharded(mesh, 0, 8, 4))
y = DTensor.from_local(x.to_local() @ w.to_local(), mesh, [Partial()])
y.redistribute(placements=[Shard(0)]).tanh().sum().backward()
step(w)

# %% scalar_temperature slow
temperature, x = nn.Parameter(replicated(mesh, 1)), sharded(mesh, 0, 4, 8)
y = (x.to_local() / temperature.to_local()).softmax(-1)  # expect: wrong-gradient
DTensor.from_local(y, mesh, [Shard(0)]).square().sum().backward()

# %% under_autocast slow
weight, x = nn.Parameter(replicated(mesh, 8, 8)), sharded(mesh, 1, 2, 4, 8)
with torch.autocast("cpu", torch.bfloat16):
    y = F.linear(x.to_local(), weight.to_local())  # expect: wrong-gradient
DTensor.from_local(y.float(), mesh, [Shard(1)]).sum().backward()

# %% asked_for_with_autograd_grad slow
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
y = x.to_local() * gain.to_local()  # expect: wrong-gradient
print(torch.autograd.grad(DTensor.from_local(y, mesh, [Shard(0)]).square().sum(), gain))

# %% router_gates_for_expert_shards slow
router, experts = nn.Parameter(replicated(mesh, 8, 4)), nn.Parameter(sharded(mesh, 0, 4, 8, 8))
x = replicated(mesh, 3, 8)
gates = (x @ router).softmax(-1).to_local()  # expect: wrong-gradient
y = torch.einsum("te,td,edf->tf", gates.chunk(world, 1)[rank], x.to_local(), experts.to_local())
DTensor.from_local(y, mesh, [Partial()]).full_tensor().square().sum().backward()

# %% gradient_relabelled_afterwards slow
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
DTensor.from_local(x.to_local() * gain.to_local(), mesh, [Shard(0)]).square().sum().backward()
terms = DTensor.from_local(gain.grad.to_local(), mesh, [Partial()])
gain.grad = terms.redistribute(placements=[Replicate()])
step(gain)

# %% shard_gradient_declared_replicated slow
weight, x = nn.Parameter(sharded(mesh, 0, 8, 8)), replicated(mesh, 4, 8)
y = F.linear(x.to_local(), weight.to_local(grad_placements=[Shard(0)]))
DTensor.from_local(y, mesh, [Shard(1)]).full_tensor().square().sum().backward()
