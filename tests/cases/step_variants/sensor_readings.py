import logging

import torch
import torch.distributed as dist
from torch import nn

log = logging.getLogger("train")


def readings():
    table = torch.randn(4, 10, 8, generator=torch.Generator().manual_seed(3))
    table[1, 7, 2] = float("nan")
    for block in table:
        yield block[dist.get_rank() :: dist.get_world_size()]


def usable(loss):
    ok = torch.isfinite(loss.detach()).int()
    return bool(ok)


def synchronize(model):
    grads = [p.grad for p in model.parameters()]
    bucket = torch._utils._flatten_dense_tensors(grads)
    dist.all_reduce(bucket)
    bucket /= dist.get_world_size()
    for grad, mean in zip(grads, torch._utils._unflatten_dense_tensors(bucket, grads)):
        grad.copy_(mean)


def main():
    dist.init_process_group("gloo")
    torch.manual_seed(27)
    model = nn.Sequential(nn.Linear(8, 3), nn.Tanh(), nn.Linear(3, 8))
    optimizer = torch.optim.NAdam(model.parameters(), lr=0.01)
    for index, x in enumerate(readings()):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x)
        if usable(loss):
            loss.backward()
            synchronize(model)
            optimizer.step()
        else:
            log.warning("batch %d: loss is not finite", index)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
