import torch
import torch.distributed as dist
import torch.nn as nn
import torch.nn.functional as F
from torch.nn.parallel import DistributedDataParallel as DDP

TEMPERATURE = 0.2


@torch.no_grad()
def concat_all_gather(tensor):
    gathered = [torch.zeros_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, tensor.contiguous())
    return torch.cat(gathered, dim=0)


def nt_xent(z):
    n = z.size(0)
    offset = dist.get_rank() * n
    similarity = z @ concat_all_gather(z).t() / TEMPERATURE
    own = F.one_hot(torch.arange(n) + offset, similarity.size(1)).bool()
    partner = (torch.arange(n) + n // 2) % n + offset
    return F.cross_entropy(similarity.masked_fill(own, -1e9), partner)


def main():
    dist.init_process_group("gloo")
    rank, world_size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Conv2d(3, 8, 3), nn.GELU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 16))
    model = DDP(encoder)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=1e-4)
    images = torch.randn(3, 8, 3, 8, 8)
    augmented = images.flip(-1) + 0.1 * torch.randn_like(images)
    for first, second in zip(images, augmented):
        views = torch.cat([first[rank::world_size], second[rank::world_size]])
        loss = nt_xent(F.normalize(model(views), dim=1))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
