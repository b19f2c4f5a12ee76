import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

VOCAB, DIM = 24, 10


class TinyLM(nn.Module):
    def __init__(self):
        super().__init__()
        self.lower = nn.Sequential(nn.Embedding(VOCAB, DIM), nn.Linear(DIM, DIM), nn.Tanh())
        self.upper = nn.Sequential(nn.Linear(DIM, DIM), nn.LayerNorm(DIM), nn.Linear(DIM, VOCAB, bias=False))
        nn.init.normal_(self.lower[0].weight, std=0.3)
        self.upper[2].weight = self.lower[0].weight


def first_stage(module, ids, peer):
    hidden = module(ids[:, :-1])
    dist.send(hidden.detach(), peer)
    grad = torch.empty_like(hidden)
    dist.recv(grad, peer)
    hidden.backward(grad)


def last_stage(module, ids, peer):
    hidden = torch.empty(len(ids), ids.size(1) - 1, DIM)
    dist.recv(hidden, peer)
    hidden.requires_grad_()
    F.cross_entropy(module(hidden).transpose(1, 2), ids[:, 1:]).backward()
    dist.send(hidden.grad, peer)


def main():
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "pp"))
    dp, pp = mesh["dp"], mesh["pp"]
    is_first = pp.get_local_rank() == 0
    peer = dist.get_global_rank(pp.get_group(), 1 - pp.get_local_rank())
    torch.manual_seed(14)
    lm = TinyLM()
    model, run = (lm.lower, first_stage) if is_first else (lm.upper, last_stage)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01, eps=1e-6)
    for _ in range(3):
        ids = torch.randint(VOCAB, (8, 7)).chunk(dp.size())[dp.get_local_rank()]
        optimizer.zero_grad()
        run(model, ids, peer)
        for p in model.parameters():
            dist.all_reduce(p.grad, group=dp.get_group())
            p.grad /= dp.size()
        dist.all_reduce(lm.lower[0].weight.grad, group=pp.get_group())
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
