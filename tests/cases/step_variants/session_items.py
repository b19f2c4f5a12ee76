import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class NextItem(nn.Module):
    def __init__(self, items=28, dim=8):
        super().__init__()
        self.table = nn.Embedding(items, dim)
        self.encoder = nn.Sequential(nn.Linear(dim, dim), nn.ReLU(), nn.Linear(dim, dim))
        self.scorer = nn.Linear(dim, items)
        self.scorer.weight = self.table.weight

    def forward(self, clicks):
        return self.scorer(self.encoder(self.table(clicks).mean(1)))


def materialize(model, weights):
    made = {}
    for path, old in list(model.named_parameters(remove_duplicate=False)):
        owner, _, leaf = path.rpartition(".")
        key = path
        if key not in made:
            made[key] = nn.Parameter(weights[path].clone())
        setattr(model.get_submodule(owner), leaf, made[key])


dist.init_process_group(backend="gloo")
rank = dist.get_rank()
world = dist.get_world_size()
torch.manual_seed(42)
mesh = init_device_mesh("cpu", (world,))
weights = NextItem().state_dict()
with torch.device("meta"):
    model = NextItem()
materialize(model, weights)
fully_shard(model.encoder, mesh=mesh)
fully_shard(model, mesh=mesh)
optimizer = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.9)
for _ in range(3):
    clicks = torch.randint(28, (12, 5)).chunk(world)[rank]
    F.cross_entropy(model(clicks[:, :-1]), clicks[:, -1]).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
