import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard


class RewardModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.body = nn.Sequential(nn.Linear(8, 10), nn.Tanh(), nn.Linear(10, 2, bias=False))

    def forward(self, ids):
        return self.body(self.embed(ids).mean(-2)).sum(-1)


@torch.no_grad()
def limit_gradients(model, max_norm):
    shards = [p.grad.to_local() for p in model.parameters()]
    norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(shards)))
    if norm > max_norm:
        torch._foreach_mul_(shards, max_norm / norm.item())
    return norm.item()


def main():
    dist.init_process_group(backend="gloo")
    rank = dist.get_rank()
    world = dist.get_world_size()
    torch.manual_seed(34)
    mesh = init_device_mesh("cpu", (world,))
    model = RewardModel()
    fully_shard(model.body, mesh=mesh)
    fully_shard(model, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, weight_decay=0.01)
    for step in range(3):
        chosen, rejected = model(torch.randint(20, (2, 8, 3))[:, rank::world])
        (-F.logsigmoid(chosen - rejected)).mean().backward()
        norm = limit_gradients(model, 0.05)
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0:
            print(f"step {step} grad norm {norm:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
