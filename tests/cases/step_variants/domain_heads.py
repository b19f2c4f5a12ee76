import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F


class Trainer:
    def __init__(self, rank, world):
        self.rank = rank
        heads = [nn.Sequential(nn.Linear(5, 7), nn.ReLU(), nn.Linear(7, 1)) for _ in range(4)]
        self.experts = nn.ModuleDict({f"e{i}": h for i, h in enumerate(heads) if i % world == rank})
        self.optimizer = torch.optim.Adam(self.experts.parameters(), lr=0.01)

    def step(self, x, y):
        losses = [F.mse_loss(h(x[int(key[1:])]), y[int(key[1:])]) for key, h in self.experts.items()]
        loss = sum(losses) / 4
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total.item()

    def export(self, path):
        state = self.experts.state_dict()
        if self.rank == 0:
            torch.save(state, path)
        dist.barrier()


dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(8)
trainer = Trainer(rank, world)
for step in range(3):
    loss = trainer.step(torch.randn(4, 6, 5), torch.randn(4, 6, 1))
    if rank == 0:
        print(f"step {step}: {loss:.4f}")
trainer.export("model.pt")
dist.destroy_process_group()
