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
