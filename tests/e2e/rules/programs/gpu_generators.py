from header import *
from torch.distributed.tensor import randn

mesh = init_device_mesh("cuda", (world,), mesh_dim_names=("tp",))
torch.manual_seed(rank)

# %% first_draw_shares_the_state
x = randn(4, 8, device_mesh=mesh, placements=[Replicate()])
noise = torch.randn(4, 8, device=mesh.device_type)
parallel_mlp(mesh)(F.dropout(x.to_local() + noise)).sum().backward()

# %% hosts_keep_their_own_states
model = parallel_mlp(mesh)
nn.init.normal_(model[0].weight)
model(torch.randn(4, 8).cuda()).sum().backward()  # expect: replica-divergence

# %% seeded_apart_after_the_first_draw
randn(4, device_mesh=mesh, placements=[Shard(0)])
torch.manual_seed(rank)
x = randn(4, 8, device_mesh=mesh, placements=[Replicate()])
print(x.sum())  # expect: replica-divergence

# %% shards_draw_their_own_numbers
torch.manual_seed(0)
part = randn(4, 8, device_mesh=mesh, placements=[Shard(0)]).to_local()
parallel_mlp(mesh)(part)  # expect: replica-divergence

# %% gpus_seeded_apart
torch.manual_seed(0)
torch.cuda.manual_seed(rank)
model = parallel_mlp(mesh)
model(torch.randn(4, 8).cuda())
model(torch.randn(4, 8, device="cuda"))  # expect: replica-divergence

# %% states ranks=1
from torch.utils.checkpoint import checkpoint


def draw(device="cuda", **options):
    return torch.rand(4, device=device, **options).tolist()


torch.manual_seed(1)
first, on_host = draw(), draw("cpu")
torch.manual_seed(1)
assert draw("cpu") == on_host != first == draw() != draw()
host_state = torch.get_rng_state()
torch.cuda.manual_seed(seed=1)
assert draw() == first and torch.equal(torch.get_rng_state(), host_state)
assert torch.cuda.initial_seed() == 1
state, following = torch.cuda.get_rng_state(device="cuda"), draw()
assert (state.shape, state.device.type) == ((16,), "cpu")
torch.cuda.set_rng_state(new_state=state)
with torch.random.fork_rng(devices=[0]):
    assert draw() == following
assert draw() == following
own = torch.Generator(device="cuda").manual_seed(1)
assert own.device.type == "cuda" and isinstance(own, torch.Generator)
assert draw(generator=own) == first != draw(generator=own)
x = torch.ones(64, device="cuda", requires_grad=True)
for reentrant in (False, True):
    x.grad = None
    dropped = checkpoint(F.dropout, x, use_reentrant=reentrant)
    dropped.sum().backward()
    assert torch.equal(x.grad, dropped)
