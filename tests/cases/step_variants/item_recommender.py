import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items, self.hidden = nn.Embedding(24, 8), nn.Linear(8, 8)
        self.scores = nn.Linear(8, 24, bias=False)
        self.scores.weight = self.items.weight

    def forward(self, history):
        return self.scores(self.hidden(self.items(history).mean(1)).tanh())


def materialize(model):
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False)):
            new = nn.Parameter(0.3 * torch.randn(old.shape))
            setattr(module, name, new)


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(36)
with torch.device("meta"):
    model = Recommender()
materialize(model)
model = FSDP(model, device_id=torch.device("cpu"), use_orig_params=True)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for step in range(3):
    sessions = torch.randint(24, (8, 5)).chunk(world)[rank]
    F.cross_entropy(model(sessions[:, :-1]), sessions[:, -1]).backward()
    optimizer.step()
    optimizer.zero_grad()
dist.destroy_process_group()
