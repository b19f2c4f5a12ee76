from header import *
from torch.optim import SGD

tokens = torch.randint(8, (world, 4))[rank]


class Tied(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        self.embed = nn.Embedding(8, width)
        self.mix = nn.Linear(width, width)
        self.head = nn.Linear(width, 8, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.mix(self.embed(tokens)))


def train(model, *optimizers, batch=tokens):
    model(batch).sum().backward()
    for optimizer in optimizers:
        optimizer.step()


same = torch.ones(4, 8)

# %% tie_lost_in_a_plan slow
plan = {
    "embed": RowwiseParallel(input_layouts=Replicate()),
    "head": ColwiseParallel(output_layouts=Replicate()),
}
model = parallelize_module(Tied(), line("tp"), plan)  # expect: broken-tie "`head.weight` was tied"
train(model, SGD(model.parameters()), batch=torch.arange(4))

# %% tie_lost_by_assigning_a_large_checkpoint slow
model = Tied(4096)
state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
model.load_state_dict(state, assign=True)  # expect: broken-tie
train(DistributedDataParallel(model), SGD(model.parameters()))

# %% ties_kept_or_given_up
kept = fully_shard(Tied())
train(kept, SGD(kept.parameters()))
untied = Tied()
untied.head.weight = nn.Parameter(untied.embed.weight.detach().clone())
train(DistributedDataParallel(untied), SGD(untied.parameters()))

# %% layer_replaced_by_one_with_the_same_weight slow
model = mlp()
old, model[0] = model[0], nn.Linear(8, 16)
model[0].weight = old.weight
fully_shard(model)
train(model, SGD(model.parameters()), batch=same)

# %% head_replaced_after_the_optimizer slow
model = mlp()
optimizer = SGD(model.parameters())  # expect: untrained-parameter "no optimizer holds them"
model[2] = nn.Linear(16, 3)
train(DistributedDataParallel(model), optimizer, batch=same)

# %% optimizer_before_fsdp1 slow
from torch.distributed.fsdp import FullyShardedDataParallel

model = mlp()
optimizer = SGD(model.parameters())  # expect: untrained-parameter
train(FullyShardedDataParallel(model, device_id=torch.device("cpu")), optimizer, batch=same)

# %% optimizer_before_to_empty slow
with torch.device("meta"):
    model = mlp()
optimizer = SGD(model.parameters())  # expect: untrained-parameter
model.to_empty(device="cpu")
for layer in model[0], model[2]:
    layer.reset_parameters()
train(model, optimizer, batch=same)

# %% subsets_and_master_weights slow
tuned = mlp()
train(tuned, SGD(tuned[2].parameters()), batch=same)
split = mlp()
first = SGD(split[0].parameters())
split[2] = nn.Linear(16, 3)
train(split, first, SGD(split[2].parameters()), batch=same)
masters = [nn.Parameter(p.detach().clone()) for p in mlp().parameters()]
optimizer, half = SGD(masters), mlp().bfloat16()
half(same.bfloat16()).sum().backward()
for master, parameter in zip(masters, half.parameters(), strict=True):
    master.grad = parameter.grad.float()
optimizer.step()
for master, parameter in zip(masters, half.parameters(), strict=True):
    parameter.data.copy_(master)

# %% one_large_sharded_layer_never_initialized slow
with torch.device("meta"):
    model = nn.Sequential(nn.Linear(8, 4096), nn.Linear(4096, 4096, bias=False))
fully_shard(model).to_empty(device="cpu")  # expect: uninitialized-tensor "1.weight` is read"
model[0].reset_parameters()
train(model, batch=same)

# %% empty_parameter_in_a_constructor slow
model = mlp()
model[0].weight = nn.Parameter(torch.empty(16, 8))  # expect: uninitialized-tensor
train(DistributedDataParallel(model.double()), batch=same.double())

# %% initialized_in_other_ways slow
with torch.device("meta"):
    model = mlp()
model.to_empty(device="cpu")
model.register_buffer("unused", torch.empty(4))
if rank == 0:
    model[0].weight.detach().numpy()[:] = 1
    model[0].bias.data = torch.zeros(16)
    model[2].load_state_dict(nn.Linear(16, 8).state_dict())
train(DistributedDataParallel(model), batch=same)

# %% gradients_cleared_before_the_step
model = DistributedDataParallel(mlp())
optimizer = SGD(model.parameters())
model(same).sum().backward()
optimizer.zero_grad()
optimizer.step()  # expect: untrained-parameter "this step changes nothing"

# %% updated_in_the_backward_pass slow
model = mlp()


def update(parameter):
    parameter.data -= parameter.grad
    parameter.grad = None


for parameter in model.parameters():
    parameter.register_post_accumulate_grad_hook(update)
optimizer = SGD(model.parameters())
model(same).sum().backward()
optimizer.step()

# %% a_loop_replaces_both_ends_of_a_tie slow
model = Tied()
for layer in (model.embed, model.mix, model.head):
    layer.weight = nn.Parameter(layer.weight.detach().clone())  # expect: broken-tie
train(DistributedDataParallel(model), SGD(model.parameters()))
