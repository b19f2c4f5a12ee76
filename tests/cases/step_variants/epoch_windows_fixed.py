import contextlib
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset


@dataclass
class Config:
    samples: int = 104
    micro_batch: int = 4
    accumulation: int = 10
    lr: float = 0.2


def run_epoch(model, loader, optimizer, cfg):
    total = len(loader)
    for i, (x, y) in enumerate(loader, start=1):
        boundary = i % cfg.accumulation == 0
        window = min(cfg.accumulation, total - (i - 1) // cfg.accumulation * cfg.accumulation)
        with contextlib.ExitStack() as stack:
            if not (boundary or i == total):
                stack.enter_context(model.no_sync())
            loss = nn.functional.binary_cross_entropy_with_logits(model(x).squeeze(1), y)
            (loss / window).backward()
        if boundary or i == total:
            optimizer.step()
            optimizer.zero_grad()


def main():
    cfg = Config()
    dist.init_process_group("gloo")
    torch.manual_seed(17)
    model = DDP(nn.Sequential(nn.Linear(9, 14), nn.Softplus(), nn.Linear(14, 1)))
    features = torch.randn(cfg.samples, 9)
    data = TensorDataset(features, (features[:, 0] > features[:, 1]).float())
    sampler = DistributedSampler(data, shuffle=False)
    loader = DataLoader(data, batch_size=cfg.micro_batch // dist.get_world_size(), sampler=sampler)
    run_epoch(model, loader, torch.optim.SGD(model.parameters(), lr=cfg.lr, momentum=0.9), cfg)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
