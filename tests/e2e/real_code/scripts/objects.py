"""Python objects and small tensors that travel between ranks and steer the script."""

from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass
class Settings:
    name: str
    width: int


dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
settings = [Settings("first", 24) if rank == 0 else None]
dist.broadcast_object_list(settings, src=0)
assert settings[0].width == 24

rounds = torch.tensor([3 if rank == 0 else 0], device="cuda")
dist.broadcast(rounds, 0)
for _ in range(rounds.item()):
    dist.all_reduce(torch.ones(settings[0].width, device="cuda"))

share = [None]
dist.scatter_object_list(share, [f"part{i}" for i in range(size)] if rank == 0 else None)
assert share == [f"part{rank}"]

lengths = [None] * size
dist.all_gather_object(lengths, {"tokens": list(range(10 * rank + 1))})
assert sum(len(entry["tokens"]) for entry in lengths) >= size

metrics = [None] * size if rank == 0 else None
dist.gather_object({"loss": 1.0, "name": "x" * rank}, metrics, dst=0)
if rank == 0:
    print(sum(entry["loss"] for entry in metrics))
    dist.send_object_list([{"shape": (4, 5)}], dst=1)
elif rank == 1:
    message = [None]
    dist.recv_object_list(message, src=0)
    assert message[0]["shape"] == (4, 5)
dist.destroy_process_group()
