import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Conv2d(1, 3, 3)
        self.boxes = nn.Linear(12, 4)

    def forward(self, images):
        return self.boxes(self.features(images).relu().flatten(1)).sigmoid()


def train_step(model, optimizer, images, boxes, present):
    found = present.sum()
    dist.all_reduce(found)
    if found.item() == 0:
        return
    optimizer.zero_grad()
    errors = F.smooth_l1_loss(model(images), boxes, reduction="none").sum(1)
    (errors * present).mean().backward()
    for p in model.parameters():
        dist.all_reduce(p.grad)
        p.grad.div_(dist.get_world_size())
    optimizer.step()


dist.init_process_group(backend="gloo")
rank = dist.get_rank()
world = dist.get_world_size()
torch.manual_seed(38)
model = Detector()
optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)
annotated = torch.tensor([[1, 0, 1, 1, 0, 1, 1, 1], [1, 1, 0, 1, 0, 0, 1, 0], [0, 1, 1, 0, 1, 1, 0, 1]])
for present in annotated:
    batch = (torch.randn(8, 1, 4, 4), torch.rand(8, 4), present)
    train_step(model, optimizer, *(t.chunk(world)[rank] for t in batch))
dist.barrier()
dist.destroy_process_group()
