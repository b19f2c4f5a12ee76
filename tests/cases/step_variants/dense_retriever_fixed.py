import torch
import torch.distributed as dist
import torch.distributed.nn.functional as dist_nn
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


class BiEncoder(nn.Module):
    def __init__(self, vocab=60, dim=12, passages_per_query=2):
        super().__init__()
        self.passages_per_query = passages_per_query
        self.bag = nn.EmbeddingBag(vocab, dim)
        self.query_proj = nn.Linear(dim, dim)
        self.passage_proj = nn.Linear(dim, dim)

    def cross_device(self, reps):
        reps = reps.contiguous()
        everyone = torch.cat(dist_nn.all_gather(reps))
        return everyone

    def forward(self, queries, passages):
        q = self.query_proj(self.bag(queries))
        p = self.cross_device(self.passage_proj(self.bag(passages.flatten(0, 1))))
        positives = (torch.arange(len(q)) + dist.get_rank() * len(q)) * self.passages_per_query
        return F.cross_entropy(4 * q @ p.T, positives)


dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = DDP(BiEncoder())
optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
dataset = TensorDataset(torch.randint(60, (24, 4)), torch.randint(60, (24, 2, 7)))
loader = DataLoader(dataset, batch_size=8 // world_size, sampler=DistributedSampler(dataset, shuffle=False))
for step, (queries, passages) in enumerate(loader):
    loss = model(queries, passages)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if rank == 0:
        print(f"step {step} loss {loss.item():.4f}")
dist.destroy_process_group()
