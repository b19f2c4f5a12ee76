import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn as nn
import torch.nn.functional as F

BATCH = 16


class Replay:
    def __init__(self, size, seed):
        self.states, self.returns = torch.randn(size, 6), torch.randn(size)
        self.actions = torch.randint(3, (size,))
        self.generator = torch.Generator().manual_seed(seed)

    def sample(self, rank, world):
        order = torch.randperm(len(self.states), generator=self.generator)
        picks = order[rank:BATCH:world]
        return self.states[picks], self.actions[picks], self.returns[picks]


def mean_gradients(model):
    for p in model.parameters():
        p.grad = funcol.wait_tensor(funcol.all_reduce(p.grad, "sum", dist.group.WORLD)) / dist.get_world_size()


dist.init_process_group(backend="gloo")
rank = dist.get_rank()
world = dist.get_world_size()
torch.manual_seed(36)
model = nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 3))
optimizer = torch.optim.RMSprop(model.parameters(), lr=0.005, eps=1e-3)
replay = Replay(128, seed=5)
for _ in range(3):
    states, actions, returns = replay.sample(rank, world)
    q = model(states).gather(1, actions[:, None]).squeeze(1)
    optimizer.zero_grad()
    F.smooth_l1_loss(q, returns).backward()
    mean_gradients(model)
    optimizer.step()
dist.destroy_process_group()
