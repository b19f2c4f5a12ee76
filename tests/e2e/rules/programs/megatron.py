from header import *


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        grad = grad.contiguous().clone()
        dist.all_reduce(grad)
        return grad


class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x = x.clone()
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


def gather_rows(x):
    whole = x.new_empty(x.shape[0] * world, *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous())
    return whole


def scatter_rows(x):
    own = x.new_empty(x.shape[0] // world, *x.shape[1:])
    dist.reduce_scatter_tensor(own, x.contiguous())
    return own


class GatherSequence(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: gather_rows(x))
    backward = staticmethod(lambda ctx, grad: scatter_rows(grad))


class ScatterSequence(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: scatter_rows(x))
    backward = staticmethod(lambda ctx, grad: gather_rows(grad))


class GatherFeatures(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        parts = [torch.empty_like(x) for _ in range(world)]
        dist.all_gather(parts, x.contiguous())
        return torch.cat(parts, -1)

    @staticmethod
    def backward(ctx, grad):
        return grad.chunk(world, -1)[rank].contiguous()


def part(dim, *shape):
    return nn.Parameter(torch.randn(shape).chunk(world, dim)[rank].clone())


up, down, bias = part(0, 16, 8), part(1, 8, 16), nn.Parameter(torch.zeros(8))
norm, x = nn.LayerNorm(8), torch.randn(4, 2, 8)

# %% block
h = F.gelu(F.linear(Copy.apply(norm(x)), up))
y = x + Reduce.apply(F.linear(h, down)) + bias
loss = y.square().mean()
loss.backward()
print(loss.item())
step(up, down, bias, *norm.parameters())

# %% copy_forgotten
h = F.linear(norm(x), up)  # expect: wrong-gradient "`norm.weight`"
y = Reduce.apply(F.linear(F.gelu(h), down))
y.square().mean().backward()
step(up, down, *norm.parameters())

# %% reduce_forgotten slow
y = F.linear(F.gelu(F.linear(x, up)), down)
y.square().mean().backward()  # expect: partial-escape
step(up, down)

# %% activation_before_the_sum slow
y = F.linear(F.gelu(F.linear(x, up)), down)
y = Reduce.apply(y.relu())  # expect: partial-escape "`relu`"
y.square().mean().backward()

# %% bias_before_the_sum
y = F.linear(F.gelu(F.linear(x, up)), down, bias)  # expect: partial-escape "counts once for each"
Reduce.apply(y).square().mean().backward()

# %% residual_before_the_sum slow
y = x + F.linear(F.gelu(F.linear(x, up)), down)  # expect: partial-escape
Reduce.apply(y).square().mean().backward()

# %% bias_on_one_rank slow
y = F.linear(F.gelu(F.linear(x, up)), down, bias if rank == 0 else None)
Reduce.apply(y).square().mean().backward()

# %% bias_divided slow
with torch.no_grad():
    y = F.linear(F.gelu(F.linear(x, up)), down, bias / world)
    dist.all_reduce(y)
print(y.relu())

# %% summed_twice slow
y = Reduce.apply(F.linear(F.gelu(F.linear(x, up)), down)).detach()
dist.all_reduce(y)  # expect: partial-escape "already complete"
print(y.relu())

# %% gradient_summed_in_both_directions
import torch.distributed.nn.functional as differentiable

y = F.linear(F.gelu(F.linear(x, up)), down)
y = differentiable.all_reduce(y)  # expect: partial-escape "the gradient is already complete"
y.square().mean().backward()
step(up, down)

# %% shards_drawn_on_each_rank slow
torch.manual_seed(1 + rank)
first, second = nn.Linear(8, 16 // world), nn.Linear(16 // world, 8, bias=False)
y = Reduce.apply(second(first(Copy.apply(norm(x))).relu())) + bias
y.square().mean().backward()
step(*first.parameters(), *second.parameters(), *norm.parameters(), bias)

# %% shards_drawn_on_each_rank_copy_forgotten
torch.manual_seed(1 + rank)
first, second = nn.Linear(8, 16 // world), nn.Linear(16 // world, 8, bias=False)
y = Reduce.apply(second(first(norm(x)).relu()))  # expect: wrong-gradient
y.square().mean().backward()
step(*first.parameters(), *second.parameters(), *norm.parameters())

# %% shards_drawn_on_each_rank_bias_before_the_sum slow
torch.manual_seed(1 + rank)
first, second = nn.Linear(8, 16 // world), nn.Linear(16 // world, 8, bias=False)
y = second(first(x).relu()) + bias  # expect: partial-escape
Reduce.apply(y).square().mean().backward()

# %% shards_drawn_from_one_seed slow
first, second = nn.Linear(8, 16 // world), nn.Linear(16 // world, 8, bias=False)
y = x
for _ in range(2):
    y = y + Reduce.apply(second(first(Copy.apply(norm(y))).relu())) + bias
y.square().mean().backward()
step(*first.parameters(), *second.parameters(), *norm.parameters(), bias)

# %% sequence_parallel
own = x.chunk(world)[rank]
y = own + ScatterSequence.apply(
    F.linear(F.linear(GatherSequence.apply(norm(own)), up).relu(), down)
)
y.square().sum().backward()
gradients = [parameter.grad for parameter in norm.parameters()]
flat = torch._utils._flatten_dense_tensors(gradients)
dist.all_reduce(flat)
for old, new in zip(gradients, torch._utils._unflatten_dense_tensors(flat, gradients), strict=True):
    old.copy_(new)
step(up, down, *norm.parameters())

# %% sequence_parallel_norm_not_summed slow
normed = norm(x.chunk(world)[rank])  # expect: wrong-gradient
y = ScatterSequence.apply(F.linear(F.linear(GatherSequence.apply(normed), up).relu(), down))
y.square().sum().backward()
step(up, down, *norm.parameters())

# %% sequence_parallel_bias_not_summed slow
y = ScatterSequence.apply(F.linear(F.linear(x, up).relu(), down))
(y + bias).square().sum().backward()  # expect: wrong-gradient "`bias`"
step(up, down, bias)

# %% gathered_output slow
head = nn.Linear(16, 4)
head(GatherFeatures.apply(F.linear(Copy.apply(norm(x)), up)).relu()).square().mean().backward()
step(up, *head.parameters(), *norm.parameters())

# %% vocabulary_parallel_embedding slow
table, tokens = part(0, 16, 8), torch.randint(16, (4, 2))
start = rank * len(table)
outside = (tokens < start) | (tokens >= start + len(table))
own = tokens - start
own[outside] = 0
y = F.embedding(own, table)
y[outside, :] = 0.0
norm(Reduce.apply(y)).square().mean().backward()
step(table, *norm.parameters())


# %% vocabulary_parallel_cross_entropy
class CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, logits, target):
        peak = logits.max(-1)[0]
        dist.all_reduce(peak, dist.ReduceOp.MAX)
        logits = logits - peak.unsqueeze(-1)
        size = logits.shape[-1]
        outside = (target < rank * size) | (target >= (rank + 1) * size)
        own = (target - rank * size).masked_fill(outside, 0)
        rows = torch.arange(len(own))
        picked = logits[rows, own].clone()
        picked[outside] = 0.0
        dist.all_reduce(picked)
        softmax = logits.exp()
        total = softmax.sum(-1)
        dist.all_reduce(total)
        ctx.save_for_backward(softmax.div_(total.unsqueeze(-1)), outside, own)
        return total.log() - picked

    @staticmethod
    def backward(ctx, grad):
        softmax, outside, own = ctx.saved_tensors
        softmax[torch.arange(len(own)), own] -= 1.0 - outside.float()
        return softmax.mul_(grad.unsqueeze(-1)), None


logits = F.linear(Copy.apply(norm(x)), up).flatten(0, 1)
loss = CrossEntropy.apply(logits, torch.randint(16, (8,))).mean()
loss.backward()
print(loss.item())
step(up, *norm.parameters())

# %% norm_over_feature_shards slow
h = F.linear(Copy.apply(norm(x)), up)
variance = Copy.apply(Reduce.apply(h.square().sum(-1, keepdim=True))) / 16
Reduce.apply(F.linear(h * variance.rsqrt(), down)).square().mean().backward()
step(up, down, *norm.parameters())

# %% gradient_norm slow
Reduce.apply(F.linear(F.linear(Copy.apply(norm(x)), up).relu(), down)).square().mean().backward()
squares = up.grad.square().sum() + down.grad.square().sum()
dist.all_reduce(squares)
total = (squares + sum(p.grad.square().sum() for p in norm.parameters())).sqrt()
for parameter in (up, down, *norm.parameters()):
    parameter.grad.mul_((1 / total).clamp(max=1))
print(total.item())
step(up, down, *norm.parameters())

# %% loss_averaged_for_the_log slow
loss = Reduce.apply(F.linear(F.linear(x, up).relu(), down)).square().mean()
loss.backward()
logged = loss.detach().clone()
dist.all_reduce(logged)
print(logged.item() / world)

# %% replicated_gradients_averaged slow
y = Reduce.apply(F.linear(F.linear(Copy.apply(norm(x)), up).relu(), down))
y.square().mean().backward()
for parameter in norm.parameters():
    dist.all_reduce(parameter.grad)
    parameter.grad /= world
step(up, down, *norm.parameters())

# %% replicated_gradients_summed slow
y = Reduce.apply(F.linear(F.linear(Copy.apply(norm(x)), up).relu(), down))
y.square().mean().backward()
for parameter in norm.parameters():
    dist.all_reduce(parameter.grad)  # expect: partial-escape "already complete"
step(up, down, *norm.parameters())

# %% functional_collectives slow
h = F.linear(x, up).relu()
y = funcol.all_reduce(F.linear(h, down).detach(), "sum", dist.group.WORLD)
print((y + bias).relu().sum().item())

# %% asynchronous_sum slow
y = F.linear(F.linear(x, up).relu(), down).detach()
work = dist.all_reduce(y, async_op=True)
work.wait()
print(y.softmax(-1))

# %% sum_by_gathering slow
y = F.linear(F.linear(x, up).relu(), down).detach()
terms = [torch.empty_like(y) for _ in range(world)]
dist.all_gather(terms, y)
print(torch.stack(terms).sum(0).relu())

# %% sum_on_the_first_rank slow
y = F.linear(F.linear(x, up).relu(), down).detach()
dist.reduce(y, 0)
if rank == 0:
    print(y.relu().max().item())

# %% sum_around_a_ring slow
y = F.linear(F.linear(x, up).relu(), down).detach()
other = torch.empty_like(y)
for work in [dist.isend(y, 1 - rank), dist.irecv(other, 1 - rank)]:
    work.wait()
print((y + other).relu().max().item())

# %% compared_with_the_whole slow
full_up, full_down = torch.randn(16, 8), torch.randn(8, 16)
y = (x @ full_up.chunk(world)[rank].T).relu() @ full_down.chunk(world, 1)[rank].T
print(y.norm().item(), y.abs().max())
dist.all_reduce(y)
print((y - (x @ full_up.T).relu() @ full_down.T).abs().max().item())

# %% attention_heads slow
qkv, out = part(0, 48, 8), part(1, 8, 16)
q, k, v = F.linear(Copy.apply(norm(x)), qkv).view(4, 2, -1, 12).permute(1, 2, 0, 3).chunk(3, -1)
mixed = ((q @ k.transpose(-1, -2)) / 2).softmax(-1) @ v
y = Reduce.apply(F.linear(mixed.permute(2, 0, 1, 3).flatten(2), out))
y.square().mean().backward()
step(qkv, out, *norm.parameters())

# %% one_head_on_each_rank slow
wq, wk, out = part(0, 8, 8), part(0, 8, 8), part(1, 8, 8)
h = Copy.apply(norm(x[:, 0]))
q, k = F.linear(h, wq), F.linear(h, wk)
Reduce.apply(F.linear((q @ k.T).softmax(-1) @ k, out)).square().mean().backward()
step(wq, wk, out, *norm.parameters())

# %% low_rank_adapter slow
a, b = nn.Parameter(torch.randn(2, 8)), part(0, 16, 2)
h = F.linear(Copy.apply(x), up) + F.linear(Copy.apply(F.linear(x, a)), b)
Reduce.apply(F.linear(h.relu(), down)).square().mean().backward()
step(a, b)

# %% low_rank_adapter_copy_too_early slow
a, b = nn.Parameter(torch.randn(2, 8)), part(0, 16, 2)
h = Copy.apply(x)
h = F.linear(h, up) + F.linear(F.linear(h, a), b)  # expect: wrong-gradient "`a`"
Reduce.apply(F.linear(h.relu(), down)).square().mean().backward()
step(a, b)

# %% experts_behind_all_to_all slow
from torch.distributed.nn.functional import all_to_all_single

router, expert = nn.Linear(8, 1), nn.Linear(8, 8)
own = torch.randn(world, 4, 8)[rank]
sent = own * router(own).sigmoid()
y = expert(all_to_all_single(torch.empty_like(sent), sent))
all_to_all_single(torch.empty_like(y), y).square().mean().backward()
for parameter in router.parameters():
    dist.all_reduce(parameter.grad)
step(*router.parameters(), *expert.parameters())

# %% experts_on_replicated_tokens slow
experts = nn.ModuleList(nn.Linear(8, 8) for _ in range(world))
router = nn.Linear(8, world)
gates = Copy.apply(router(x).softmax(-1))
y = Reduce.apply(gates[..., rank, None] * experts[rank](Copy.apply(norm(x))).relu())
y.square().mean().backward()
step(*router.parameters(), *experts[rank].parameters(), *norm.parameters())

# %% pipeline_by_hand slow
stage = nn.Linear(8, 8)
if rank == 0:
    y = stage(x)
    dist.send(y.detach(), 1)
    grad = torch.empty_like(y)
    dist.recv(grad, 1)
    y.backward(grad)
else:
    h = torch.empty(4, 2, 8)
    dist.recv(h, 0)
    h.requires_grad_()
    stage(h).square().mean().backward()
    dist.send(h.grad, 0)
step(*stage.parameters())

# %% vocabulary_parallel_embedding_from_one_seed slow
table, tokens = nn.Embedding(16 // world, 8), torch.randint(16, (4, 2))
own = tokens - rank * table.num_embeddings
inside = (own >= 0) & (own < table.num_embeddings)
y = table(own.clamp(0, table.num_embeddings - 1)) * inside.unsqueeze(-1)
norm(Reduce.apply(y)).square().mean().backward()
step(table.weight, *norm.parameters())

# %% local_expert_from_one_seed slow
expert, router, tokens = nn.Linear(8, 8), nn.Linear(8, world), x.flatten(0, 1)
mine = (router(tokens).argmax(-1) == rank).nonzero().flatten()
y = torch.zeros_like(tokens).index_add(0, mine, expert(Copy.apply(tokens)[mine]))
Reduce.apply(y).square().mean().backward()
step(*expert.parameters())

# %% gains_and_biases_of_own_features slow
gain, shift = nn.Parameter(torch.ones(16 // world)), nn.Parameter(torch.zeros(16 // world))
h = F.linear(x, up, shift).relu() * gain
Reduce.apply(F.linear(h, down)).square().mean().backward()
step(gain, shift, up, down)

# %% one_scale_for_each_head slow
scale = nn.Parameter(torch.ones(1))
q = F.linear(x, up).view(4, 2, 1, 8).transpose(0, 2)
h = F.scaled_dot_product_attention(q * scale.view(1, 1, 1, 1), q, q).transpose(0, 2).flatten(2)
Reduce.apply(F.linear(h, down)).square().mean().backward()
step(scale, up, down)

# %% positions_of_own_tokens slow
positions = nn.Parameter(torch.zeros(4 // world, 1, 8))
own = x.chunk(world)[rank] + positions
ScatterSequence.apply(F.linear(F.linear(GatherSequence.apply(own), up), down)).sum().backward()
step(positions)

# %% attention_over_key_shards slow
q = torch.randn(3, 8)
k, v = (torch.randn(8, 8).chunk(world)[rank] for _ in range(2))
scores = q @ k.T
out, weight = scores.softmax(-1) @ v, scores.logsumexp(-1, keepdim=True).exp()
total, out = weight.clone(), out * weight
dist.all_reduce(total)
dist.all_reduce(out)
print((out / total).tanh())

# %% overlapped_in_chunks slow
h = F.linear(x, up).relu().detach()
y = F.linear(h, down).detach()
for work in [dist.all_reduce(piece, async_op=True) for piece in y.chunk(2)]:
    work.wait()
print((y + bias).relu())

# %% quantised_sum slow
y = F.linear(F.linear(x, up).relu(), down).detach()
peak = y.abs().amax()
dist.all_reduce(peak, dist.ReduceOp.MAX)
steps = (y / peak * 63).round().clamp(-63, 63).to(torch.int8)
dist.all_reduce(steps)
print(steps * peak / 63)

# %% loss_divided_for_summed_gradients slow
import torch.distributed.nn.functional as differentiable

y = differentiable.all_reduce(F.linear(F.gelu(F.linear(norm(x), up)), down))
(y.square().mean() / world).backward()
for parameter in norm.parameters():
    dist.all_reduce(parameter.grad)
step(up, down, *norm.parameters())

# %% tensor_and_data_parallel ranks=4 slow
mesh = grid()
tp, dp = mesh["tp"], mesh["dp"]
up = nn.Parameter(torch.randn(16, 8).chunk(2)[tp.get_local_rank()].clone())
down = nn.Parameter(torch.randn(8, 16).chunk(2, 1)[tp.get_local_rank()].clone())
h = norm(x.chunk(2)[dp.get_local_rank()])
h.register_hook(lambda grad: funcol.all_reduce(grad, "sum", tp))
y = F.linear(F.linear(h, up).relu(), down)
loss = (y + (funcol.all_reduce(y.detach(), "sum", tp) - y.detach()) + bias).square().mean()
loss.backward()
for parameter in (up, down, bias, *norm.parameters()):
    dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, dp.get_group())
step(up, down, bias, *norm.parameters())

# %% summed_over_the_wrong_axis ranks=4 slow
mesh = grid()
own = mesh["tp"].get_local_rank()
y = x.chunk(2, -1)[own] @ torch.randn(8, 8).chunk(2)[own]
dist.all_reduce(y, group=mesh["dp"].get_group())
print(y.relu())  # expect: partial-escape "pending on `tp`"

# %% axis_that_has_all_ranks slow
mesh = init_device_mesh("cpu", (1, world), mesh_dim_names=("dp", "sp"))["sp"]
gain, x = nn.Parameter(replicated(mesh, 8)), sharded(mesh, 0, 4, 8)
y = x.to_local() * gain.to_local()  # expect: wrong-gradient "each `sp` rank"
DTensor.from_local(y, mesh, [Shard(0)]).square().sum().backward()
