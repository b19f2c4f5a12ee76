import sys

from header import *
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

OK = "--fault" not in sys.argv


def batches():
    for x, y in torch.randn(3, 2, 8, 8):
        yield x.chunk(world)[rank], y.chunk(world)[rank]


def train(model, data, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=0.01)
    for x, y in data:
        F.mse_loss(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()


# %% each_rank_draws_its_batch
model = DistributedDataParallel(mlp())
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
torch.manual_seed(1 + rank)
for _ in range(3):
    x, y = torch.randn(4, 8), torch.randint(8, (4,))
    loss = F.cross_entropy(model(x), y) / (1 if OK else world)  # here
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

# %% sampler_with_a_batch_for_each_rank slow
dataset = TensorDataset(torch.randn(32, 8), torch.randn(32, 8))
loader = DataLoader(dataset, batch_size=4, sampler=DistributedSampler(dataset))
train(fully_shard(mlp(), mesh=line("dp")), loader)

# %% unseeded slow
torch.seed()
model = DistributedDataParallel(mlp())
train(model, ((torch.randn(4, 8), torch.randn(4, 8)) for _ in range(3)))

# %% a_dataset_for_each_rank slow
model = DistributedDataParallel(mlp())
torch.manual_seed(rank)
inputs = torch.randn(3, 4, 8)
train(model, zip(inputs, inputs.roll(1, -1).tanh(), strict=True))

# %% windows_of_a_text slow
model = DistributedDataParallel(nn.Sequential(nn.Embedding(32, 8), nn.Linear(8, 32)))
optimizer = torch.optim.AdamW(model.parameters())
text, size, length = torch.randint(32, (400,)), 2, 8
for index in range(3):
    start = (index * world + rank) * size * length
    window = text[start : start + size * length + 1]
    x, y = window[:-1].view(size, length), window[1:].view(size, length)
    F.cross_entropy(model(x).view(-1, 32), y.view(-1)).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% fewer_micro_batches_on_more_ranks
model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
torch.manual_seed(1 + rank)
count = 4 // world
for _ in range(3):
    for _ in range(count):
        loss = F.mse_loss(model(torch.randn(2, 8)), torch.randn(2, 8))
        (loss / (count if OK else 4)).backward()  # here
    optimizer.step()
    optimizer.zero_grad()

# %% averaged_twice slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches():
    F.mse_loss(model(x), y).backward()
    for parameter in model.parameters():
        parameter.grad /= 1 if OK else world  # here
    optimizer.step()
    optimizer.zero_grad()

# %% scale_that_clipping_hides slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches():
    (F.mse_loss(model(x), y) * (1 if OK else world)).backward()  # here
    nn.utils.clip_grad_norm_(model.parameters(), 0.001)
    optimizer.step()
    optimizer.zero_grad()

# %% global_count_under_an_average slow
model = fully_shard(mlp(), mesh=line("dp"))
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches():
    kept = y > 0
    count = kept.sum()
    dist.all_reduce(count)
    loss = ((model(x) - y).square() * kept).sum() / count * (world if OK else 1)  # here
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

# %% flat_buffer_read_at_a_wrong_offset
model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8))
parameters = list(model.parameters())
optimizer = torch.optim.SGD(parameters, lr=0.1)
for x, y in batches():
    F.mse_loss(model(x), y).backward()
    order = parameters if OK or world == 1 else parameters[2:] + parameters[:2]
    flat = torch.cat([each.grad.flatten() for each in order])  # here
    dist.all_reduce(flat, dist.ReduceOp.SUM)
    for each, piece in zip(parameters, flat.split([p.numel() for p in parameters]), strict=True):
        each.grad = piece.view_as(each) / world  # here
    optimizer.step()
    optimizer.zero_grad()

# %% zero_by_hand
model = mlp()
flat = nn.utils.parameters_to_vector(model.parameters()).detach()
share = nn.Parameter(flat.chunk(world)[rank].clone())
optimizer = torch.optim.Adam([share], lr=0.01)
for x, y in batches():
    F.mse_loss(model(x), y).backward()
    gradient = torch.cat([each.grad.flatten() for each in model.parameters()])
    dist.all_reduce(gradient)
    share.grad = gradient.chunk(world)[rank] / world
    optimizer.step()
    parts = [torch.empty_like(share) for _ in range(world)]
    dist.all_gather(parts, share.detach())
    pieces = torch.cat(parts if OK else parts[::-1])  # here
    with torch.no_grad():
        sizes = [each.numel() for each in model.parameters()]
        for each, piece in zip(model.parameters(), pieces.split(sizes), strict=True):
            each.copy_(piece.view_as(each))  # here
    model.zero_grad()

# %% zero_redundancy_optimizer slow
from torch.distributed.optim import ZeroRedundancyOptimizer

model = DistributedDataParallel(mlp())
train(model, batches(), ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW))

# %% flat_parameters_with_padding ranks=4 slow
layers = nn.Sequential(nn.Linear(8, 5), nn.LayerNorm(5), nn.Linear(5, 8))
model = FullyShardedDataParallel(layers, device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.AdamW(model.parameters())
for x, y in batches():
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% half_precision slow
policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
model = fully_shard(mlp(), mesh=line("dp"), mp_policy=policy)
model.set_gradient_divide_factor(world if OK else 1)
model.set_force_sum_reduction_for_comms(True)
optimizer = torch.optim.AdamW(model.parameters())
for x, y in batches():
    F.mse_loss(model(x).float(), y).backward()  # here
    optimizer.step()
    optimizer.zero_grad()

# %% update_by_hand slow
model = mlp()
for x, y in batches():
    F.mse_loss(model(x), y).backward()
    with torch.no_grad():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter -= 0.1 * parameter.grad / (world if OK else 1)  # here
            parameter.grad = None

# %% closure slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches():
    optimizer.zero_grad()
    optimizer.step(lambda x=x, y=y: F.mse_loss(model(x), y).backward())


# %% optimizer_that_takes_the_norm_of_a_shard slow
class Normalized(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            local = parameter.grad.to_local()
            norm = parameter.grad.full_tensor().norm() if OK else local.norm()  # here
            parameter.to_local().sub_(0.1 * local / norm)  # here


model = fully_shard(mlp(), mesh=line("dp"))
train(model, batches(), Normalized(model.parameters(), {}))

# %% hook_of_one_rank slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches():
    out = model(x)
    out.register_hook(lambda gradient: gradient * (1 if OK or rank == 0 else -3))  # here
    F.mse_loss(out, y).backward()  # here
    optimizer.step()
    optimizer.zero_grad()

# %% gradients_cleared_on_one_rank slow
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches():
    F.mse_loss(model(x), y).backward()  # here
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)  # here
        parameter.grad /= world
    optimizer.step()
    if OK or rank == 0:
        optimizer.zero_grad()

# %% logged_loss
model = DistributedDataParallel(mlp())
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches():
    loss = F.mse_loss(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    logged, largest = loss.detach() / world, loss.detach().clone()
    dist.all_reduce(logged)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    logged /= 1 if OK else world
    if rank == 0:
        print(logged.item(), largest.item(), loss.item())  # here

# %% sum_of_the_samples slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
x, y = next(batches())
(model(x) - y).square().sum().backward()
optimizer.step()

# %% learning_rate_of_the_world slow
model = DistributedDataParallel(mlp())
# partial: other settings on one rank
train(model, batches(), torch.optim.SGD(model.parameters(), lr=0.01 * world))

# %% batch_norm slow
layers = nn.Sequential(nn.Linear(8, 8, bias=False), nn.BatchNorm1d(8), nn.Linear(8, 8))
train(DistributedDataParallel(layers), batches())  # partial: the batch norm at

# %% negatives_of_the_own_batch slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches():
    scores = model(x) @ y.T  # partial: one rank's samples together
    F.cross_entropy(scores, torch.arange(len(x))).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% sequence_first slow
layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)  # partial: one rank's samples together
model = DistributedDataParallel(layer)
torch.manual_seed(rank)
train(model, ((torch.randn(6, 2, 8), torch.randn(6, 2, 8)) for _ in range(3)))

# %% masked_mean slow
model = DistributedDataParallel(mlp())
optimizer = torch.optim.Adam(model.parameters())
for x, y in batches():
    kept = y > 0.3
    loss = ((model(x) - y).square() * kept).sum() / kept.sum()  # partial: another number of tokens
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()

# %% padding_in_half_precision slow
model = DistributedDataParallel(mlp().bfloat16())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
labels = torch.tensor([1, 2, 3, 4, 5, -100, -100, -100]).chunk(world)[rank]
for x, _ in batches():
    F.cross_entropy(model(x.bfloat16()), labels).backward()  # partial: another number of tokens
    optimizer.step()
    optimizer.zero_grad()

# %% no_gradient_reaches_a_layer slow
model = DistributedDataParallel(mlp())
nn.init.zeros_(model.module[2].weight)
# partial: it is zero or not a number, which proves nothing
train(model, batches(), torch.optim.SGD(model.parameters(), lr=0.0))

# %% flat_buffer_of_original_parameters_clipped slow
model = FullyShardedDataParallel(mlp(), device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.AdamW(model.parameters())
for x, y in batches():
    F.mse_loss(model(x), y).backward()
    model.clip_grad_norm_(0.01)
    optimizer.step()
    optimizer.zero_grad()

# %% sum_with_a_smaller_learning_rate slow
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1 / world)
for x, y in batches():
    F.mse_loss(model(x), y).backward()
    for parameter in model.parameters():
        dist.all_reduce(parameter.grad)
    optimizer.step()
    optimizer.zero_grad()

# %% parameters_averaged_after_the_step slow
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches():
    F.mse_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()
    for parameter in model.parameters():
        dist.all_reduce(parameter.data)  # partial: averages the parameters
        parameter.data /= world

# %% each_rank_updates_some_parameters slow
model = mlp()
parameters = list(model.parameters())
optimizer = torch.optim.Adam(parameters[rank::world])
for x, y in batches():
    model.zero_grad()
    (F.mse_loss(model(x), y) / world).backward()
    for index, parameter in enumerate(parameters):
        dist.reduce(parameter.grad, index % world)
    optimizer.step()
    for index, parameter in enumerate(parameters):
        dist.broadcast(parameter.data, index % world if OK else 0)  # here


# %% recurrent slow
class Recurrent(nn.LSTM):
    def forward(self, x):
        return super().forward(x.view(-1, 2, 4))[0].flatten(1)


train(DistributedDataParallel(Recurrent(4, 4, batch_first=True)), batches())

# %% replicas_of_other_seeds slow
# partial: they start with different values
torch.manual_seed(rank)
model = mlp()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, _ in batches():
    model(x).sum().backward()
    optimizer.step()


# %% tied_head_that_the_loss_calls slow
class Body(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.head = nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False)
        self.head.weight = self.first.weight

    def forward(self, x):
        return self.first(x).tanh()


model = Body()
fully_shard([model.first, model.head], reshard_after_forward=False)
fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for x, y in batches():
    F.mse_loss(model.head(model(x)), y).backward()
    optimizer.step()
    optimizer.zero_grad()

# %% gradient_from_outside_the_module slow
# partial: the unsharded module gives it none
mesh = line("tp")
assert mesh.size() == 2
model = parallel_mlp(mesh)
model.gain = nn.Parameter(torch.ones(8))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
(model(torch.randn(4, 8)) * model.gain).square().mean().backward()
optimizer.step()
