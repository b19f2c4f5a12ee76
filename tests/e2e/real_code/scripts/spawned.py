"""A script that starts its own ranks, in either of the usual ways."""

import os
import sys

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecision


def train(rank, world_size):
    os.environ.update(MASTER_ADDR="localhost", MASTER_PORT="12355")
    dist.init_process_group("nccl", rank=rank, world_size=world_size)
    torch.cuda.set_device(rank)
    assert dist.get_rank() == rank
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.Linear(512, 4)).to(rank)
    precision = MixedPrecision(param_dtype=torch.bfloat16)
    model = FullyShardedDataParallel(model, device_id=rank, mixed_precision=precision)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(100):
        model(torch.randn(8, 512, device=rank)).sum().backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
    model.state_dict()
    dist.destroy_process_group()


if __name__ == "__main__":
    gpus = torch.cuda.device_count()
    if "--processes" in sys.argv:
        mp.set_start_method("spawn")
        processes = [mp.Process(target=train, args=(rank, gpus)) for rank in range(gpus)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0
    else:
        mp.spawn(train, args=(gpus,), nprocs=gpus)
