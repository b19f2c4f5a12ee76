import sys

import torch.distributed.nn.functional as differentiable
from header import *

OK = "--fault" not in sys.argv


def summed(tensor, group):
    tensor = tensor.contiguous().clone()
    dist.all_reduce(tensor, group=group)
    return tensor


class Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group=None):
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return summed(grad, ctx.group), None


class Leave(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x, group: summed(x, group))
    backward = staticmethod(lambda ctx, grad: (grad, None))


def shard(dim, *shape, index=rank, count=world):
    return nn.Parameter((torch.randn(shape) / 3).chunk(count, dim)[index].clone())


def exchange(tensor, split, join):
    parts = torch.stack(tensor.chunk(world, split)).contiguous()
    arrived = differentiable.all_to_all_single(torch.empty_like(parts), parts)
    return torch.cat(list(arrived), join)


# %% each_rank_draws_its_shards
torch.manual_seed(1 + rank)
up, down = nn.Linear(8, 16 // world), nn.Linear(16 // world, 8, bias=False)
torch.manual_seed(0)
bias = nn.Parameter(torch.randn(8))
optimizer = torch.optim.Adam([*up.parameters(), *down.parameters(), bias])
for x, y in torch.randn(3, 2, 4, 8):
    term = down(F.gelu(up(x)))
    out = Leave.apply(term, None) + bias if OK else Leave.apply(term + bias, None)  # here
    F.mse_loss(out, y).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% norm_over_sharded_features
up, down = shard(0, 16, 8), shard(1, 8, 16)
optimizer = torch.optim.SGD([up, down], lr=0.1)
for x, y in torch.randn(3, 2, 4, 8):
    hidden = F.linear(x, up)
    squares = hidden.square().mean(-1, keepdim=True)  # here
    squares = differentiable.all_reduce(squares) / world if OK else squares
    out = Leave.apply(F.linear(hidden * (squares + 1e-6).rsqrt(), down), None)
    F.mse_loss(out, y).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% fused_weight_cut_by_hand slow
whole = torch.randn(2, 16, 8) / 3
own = whole.chunk(world, 1)[rank] if OK else whole.flatten(0, 1).chunk(world)[rank]
gate_up, down = nn.Parameter(own.reshape(-1, 8).clone()), shard(1, 8, 16)
optimizer = torch.optim.SGD([gate_up, down], lr=0.1)
for x, y in torch.randn(3, 2, 4, 8):
    gate, up = F.linear(x, gate_up).chunk(2, -1)  # here
    F.mse_loss(Leave.apply(F.linear(F.silu(gate) * up, down), None), y).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% fused_weight_drawn_by_each_rank slow
torch.manual_seed(1 + rank)
gate_up, down = nn.Linear(8, 32 // world), nn.Linear(16 // world, 8, bias=False)
optimizer = torch.optim.SGD([*gate_up.parameters(), *down.parameters()], lr=0.1)
torch.manual_seed(0)
for x, y in torch.randn(3, 2, 4, 8):
    gate, up = gate_up(x).chunk(2, -1)  # partial: each rank draws its own shard
    F.mse_loss(Leave.apply(down(F.silu(gate) * up), None), y).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% data_and_tensor_parallel_by_hand ranks=4 slow
size = min(2, world)
mesh = init_device_mesh("cpu", (world // size, size), mesh_dim_names=("dp", "tp"))
tp, dp, index = mesh.get_group("tp"), mesh["dp"], mesh.get_local_rank("tp")
gain = nn.Parameter(torch.ones(8))
up, down = shard(0, 16, 8, index=index, count=size), shard(1, 8, 16, index=index, count=size)
optimizer = torch.optim.Adam([gain, up, down])
torch.manual_seed(1 + dp.get_local_rank())
for _ in range(3):
    x, y = torch.randn(4, 8), torch.randn(4, 8)
    hidden = F.linear(Enter.apply(x * gain, tp), up)
    hidden = hidden.tanh() if OK else F.layer_norm(hidden, hidden.shape[-1:])  # here
    F.mse_loss(Leave.apply(F.linear(hidden, down), tp), y).backward()
    for parameter in (gain, up, down):
        dist.all_reduce(parameter.grad, group=dp.get_group())
        parameter.grad /= dp.size()
    optimizer.step()
    optimizer.zero_grad()

# %% vocabulary_parallel_loss slow
head = shard(0, 32, 8)
optimizer = torch.optim.SGD([head], lr=0.1)
for x, target in zip(torch.randn(3, 6, 8), torch.randint(32, (3, 6)), strict=True):
    logits = F.linear(x, head)
    top = logits.detach().amax(-1, keepdim=True)  # here
    if OK:
        dist.all_reduce(top, dist.ReduceOp.MAX)
    shifted = logits - top  # here
    local = target - rank * len(head)
    is_own = (local >= 0) & (local < len(head))
    picked = shifted.gather(1, local.clamp(0, len(head) - 1)[:, None])[:, 0] * is_own
    total = Leave.apply(shifted.exp().sum(-1), None)
    (total.log() - Leave.apply(picked, None)).mean().backward()
    optimizer.step()
    optimizer.zero_grad()

# %% sum_of_norms slow
up, down = shard(0, 16, 8), shard(1, 8, 16)
optimizer = torch.optim.SGD([up, down], lr=0.1)
for x, y in torch.randn(3, 2, 4, 8):
    F.mse_loss(Leave.apply(F.linear(F.linear(x, up).tanh(), down), None), y).backward()
    norm = nn.utils.get_total_norm([up.grad, down.grad])  # here
    norm = summed(norm.square(), None).sqrt() if OK else summed(norm, None)  # here
    nn.utils.clip_grads_with_norm_([up, down], 0.01, norm)  # here
    optimizer.step()
    optimizer.zero_grad()


# %% heads_exchanged_for_the_sequence
class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(32, 16), nn.Linear(16, 48), nn.Linear(16, 32)

    def forward(self, tokens):
        length = tokens.size(1)
        positions = torch.arange(length) + (rank * length if OK else 0)  # here
        h = self.embed(tokens) + (positions[:, None] * 0.5 ** torch.arange(16.0)).sin()
        q, k, v = (exchange(t, 2, 1) for t in self.qkv(h).unflatten(-1, (3, 4, 4)).unbind(2))
        heads = [t.transpose(1, 2) for t in (q, k, v)]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2)
        return self.head(h + exchange(mixed, 1, 2).flatten(2))


model = fully_shard(Attention(), mesh=line("sp"))
optimizer = torch.optim.AdamW(model.parameters())
for text in torch.randint(32, (3, 2, 9)):
    tokens, labels = text[:, :-1].chunk(world, 1)[rank], text[:, 1:].chunk(world, 1)[rank]
    F.cross_entropy(model(tokens).flatten(0, 1), labels.flatten()).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% labels_shifted_within_a_shard slow
model = DistributedDataParallel(nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 32)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for text in torch.randint(32, (3, 2, 8)):
    own = slice(rank * 8 // world, (rank + 1) * 8 // world)
    labels = text.roll(-1, 1)[:, own] if OK else text[:, own].roll(-1, 1)  # here
    F.cross_entropy(model(text[:, own]).transpose(1, 2), labels).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% causal_mask_of_a_shard slow
layer = DistributedDataParallel(nn.Linear(8, 8))
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
for x in torch.randn(3, 2, 1, 8, 8):
    q = layer(x.chunk(world, 2)[rank])
    k = torch.cat(differentiable.all_gather(q), 2)
    length = q.size(2)
    mask = torch.ones(length, 8).tril(rank * length if OK else 0).bool()  # here
    F.scaled_dot_product_attention(q, k, k, mask).square().mean().backward()  # here
    optimizer.step()
    optimizer.zero_grad()

# %% pooled_over_a_shard_of_the_sequence slow
layer = DistributedDataParallel(nn.Linear(8, 8))
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
for x, y in zip(torch.randn(3, 4, 6, 8), torch.randint(8, (3, 4)), strict=True):
    pooled = layer(x.chunk(world, 1)[rank]).tanh().mean(1)  # here
    pooled = differentiable.all_reduce(pooled) / world if OK else pooled
    F.cross_entropy(pooled, y).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% features_gathered_for_a_contrastive_loss slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in torch.randn(3, 2, 8, 8):
    u, v = model(x.chunk(world)[rank]), model(y.chunk(world)[rank])
    labels = torch.arange(len(u)) + (rank * len(u) if OK else 0)  # here
    F.cross_entropy(u @ torch.cat(differentiable.all_gather(v)).T, labels).backward()
    optimizer.step()
    optimizer.zero_grad()


# %% routed_experts
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4, bias=False)
        everyone = [nn.Linear(8, 8) for _ in range(4)]
        self.experts = nn.ModuleList(everyone[rank * 4 // world : (rank + 1) * 4 // world])

    def forward(self, x):
        scores, chosen = self.router(x).softmax(-1).max(-1)
        order, counts = chosen.argsort(stable=True), torch.bincount(chosen, minlength=4)
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts)
        sent, received = (c.view(world, -1).sum(1).tolist() for c in (counts, arriving))
        routed = funcol.all_to_all_single_autograd(x[order], received, sent, dist.group.WORLD)
        owners = torch.arange(4).repeat_interleave(arriving) % len(self.experts)
        results = sum(e(routed) * (owners == i)[:, None] for i, e in enumerate(self.experts))
        back = funcol.all_to_all_single_autograd(results, sent, received, dist.group.WORLD)
        return back[order.argsort()] * scores[:, None]


model = Experts()
optimizer = torch.optim.Adam(model.parameters())
for x, y in torch.randn(3, 2, 32, 8):
    F.mse_loss(model(x.chunk(world)[rank]), y.chunk(world)[rank]).backward()
    dist.all_reduce(model.router.weight.grad)
    model.router.weight.grad /= world
    for parameter in model.experts.parameters():
        parameter.grad /= world if OK else 1  # here
    optimizer.step()
    optimizer.zero_grad()

# %% fully_sharded_and_tensor_parallel ranks=4 slow
mesh = grid()
model = fully_shard(parallel_mlp(mesh["tp"]), mesh=mesh["dp"])
optimizer = torch.optim.AdamW(model.parameters())
torch.manual_seed(mesh.get_local_rank("dp"))
for _ in range(3):
    F.mse_loss(model(torch.randn(4, 8)), torch.randn(4, 8)).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% tensor_parallel_with_evaluations
model = parallel_mlp(line("tp"))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
for x, y in torch.randn(3, 2, 4, 8):
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
    with torch.no_grad():
        model(x)
