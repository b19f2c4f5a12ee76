"""Prints the peak that PyTorch's FSDPMemTracker finds for rank 0 of the tiny decoder.

python track_memory.py WORLD_SIZE TP
"""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from decoder import SIZES, Decoder, shard_tensors
from torch.distributed._tools.fsdp2_mem_tracker import FSDPMemTracker
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.testing._internal.distributed.fake_pg import FakeStore

world_size, tp = map(int, sys.argv[1:])
size = SIZES["tiny"]
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=world_size)
mesh = init_device_mesh("cpu", (world_size // tp, tp), mesh_dim_names=("dp", "tp"))
with torch.device("meta"):
    model = Decoder(size)
shard_tensors(model, mesh["tp"])
for module in (*model.blocks, model):
    fully_shard(module, mesh=mesh["dp"])
model.to_empty(device="cpu")
optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
batch = torch.randint(size.vocab, (1, size.tokens + 1))

tracker = FSDPMemTracker(model, optimizer)
tracker.track_inputs((batch,))
with tracker:
    # The second step is the first that begins with the optimizer's state.
    for _ in range(2):
        tracker.reset_mod_stats()
        logits = model(batch[:, :-1])
        loss = F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
print(tracker.get_tracker_snapshot("peak"), file=sys.stderr)
print(tracker.get_tracker_snapshot("peak")[torch.device("cpu")]["Total"])
