import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP


class Trainer:
    def __init__(self, model, every):
        self.model, self.every = model, every
        self.optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)

    def fit(self, batches):
        for done, (x, y) in enumerate(batches, start=1):
            full, last = done % self.every == 0, done == len(batches)
            window = min(self.every, len(batches) - (done - 1) // self.every * self.every)
            self.model.require_backward_grad_sync = full or last
            loss = F.binary_cross_entropy_with_logits(self.model(x).squeeze(1), y)
            (loss / window).backward()
            if full or last:
                self.optimizer.step()
                self.optimizer.zero_grad()


def make_batches(rank, world):
    x = torch.randn(16, 4, 10)
    y = (x.sum(-1) > 0).float()
    return list(zip(x[:, rank::world], y[:, rank::world]))


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    world = dist.get_world_size()
    torch.manual_seed(19)
    model = DDP(nn.Sequential(nn.Linear(10, 12), nn.LayerNorm(12), nn.ReLU(), nn.Linear(12, 1)))
    Trainer(model, every=6).fit(make_batches(rank, world))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
