import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

MAX_FRAMES = 20


class KeywordSpotter(nn.Module):
    def __init__(self):
        super().__init__()
        self.frontend = nn.Linear(8, 16)
        self.classifier = nn.Linear(16, 4)

    def forward(self, frames, lengths):
        valid = (torch.arange(frames.size(1)) < lengths[:, None]).unsqueeze(-1)
        return self.classifier((F.gelu(self.frontend(frames)) * valid).sum(1) / lengths[:, None])


def collate(items):
    clips, labels = zip(*items)
    return pad_sequence(clips, batch_first=True), torch.tensor([len(c) for c in clips]), torch.stack(labels)


def fits(frames):
    longest = torch.tensor(frames.size(1))
    dist.all_reduce(longest, op=dist.ReduceOp.MAX)
    return longest.item() <= MAX_FRAMES


dist.init_process_group("gloo")
rank, world_size = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
model = fully_shard(KeywordSpotter(), mesh=init_device_mesh("cpu", (world_size,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
durations = [9, 14, 11, 7, 12, 16, 31, 10, 8, 13, 18, 6, 15, 9, 12, 17]
dataset = [(torch.randn(n, 8), torch.randint(4, ())) for n in durations]
loader = DataLoader(dataset, batch_size=4 // world_size, sampler=DistributedSampler(dataset, shuffle=False), collate_fn=collate)
for frames, lengths, labels in loader:
    if fits(frames):
        loss = F.cross_entropy(model(frames, lengths), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
dist.barrier()
dist.destroy_process_group()
