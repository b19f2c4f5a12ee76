import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn as nn
import torch.nn.functional as F


class Mixture(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group
        self.gate = nn.Linear(6, 2)
        bank = [nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 6)) for _ in range(2)]
        self.bank = nn.ModuleDict({f"e{i}": bank[i] for i in range(group.rank(), 2, group.size())})

    def shuffle(self, t):
        return funcol.all_to_all_single_autograd(t.contiguous(), None, None, self.group)

    def forward(self, x):
        arrived = self.shuffle(x.repeat(2, 1)).chunk(len(self.bank))
        done = self.shuffle(torch.cat([f(t) for f, t in zip(self.bank.values(), arrived)]))
        return (done.view(2, -1, 6) * self.gate(x).softmax(-1).T[..., None]).sum(0)


class Bucket:
    def __init__(self, module, group, scale=1.0):
        self.params, self.group, self.scale = list(module.parameters()), group, scale

    def reduce(self):
        flat = torch.cat([p.grad.reshape(-1) for p in self.params]) * (self.scale / self.group.size())
        dist.all_reduce(flat, group=self.group)
        for p, g in zip(self.params, flat.split([p.numel() for p in self.params])):
            p.grad = g.view_as(p)


dist.init_process_group(backend="gloo")
rank = dist.get_rank()
world = dist.get_world_size()
torch.manual_seed(12)
ep_size = 2 if world > 1 else 1
ep_group, _ = dist.new_subgroups(ep_size)
replica_group, _ = dist.new_subgroups_by_enumeration([list(range(i, world, ep_size)) for i in range(ep_size)])
model = Mixture(ep_group)
buckets = [Bucket(model.gate, dist.group.WORLD), Bucket(model.bank, replica_group)]
optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5, nesterov=True)
for _ in range(3):
    x, y = torch.randn(16, 6).chunk(world)[rank], torch.randn(16, 6).chunk(world)[rank]
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    for bucket in buckets:
        bucket.reduce()
    optimizer.step()
dist.destroy_process_group()
