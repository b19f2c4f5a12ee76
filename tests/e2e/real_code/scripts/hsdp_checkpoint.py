"""HSDP with activation checkpointing and offloading, saved and loaded in each of the usual ways."""

import functools
import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint import state_dict as states
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, fully_shard
from torch.utils.checkpoint import create_selective_checkpoint_contexts


class Progress(Stateful):
    step = 0

    def state_dict(self):
        parameters, moments = states.get_state_dict(model, optimizer)
        return {"model": parameters, "optimizer": moments, "step": self.step}

    def load_state_dict(self, state):
        self.step = state["step"]
        states.set_state_dict(
            model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
        )


width = int(sys.argv[1])
mesh = init_device_mesh("cuda", (2, 2), mesh_dim_names=("replicate", "shard"))
with torch.device("meta"):
    blocks = [nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width)) for _ in range(3)]
keep_products = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
model = nn.Sequential(
    checkpoint_wrapper(blocks[0]),
    checkpoint_wrapper(blocks[1], context_fn=keep_products),
    blocks[2],
)
options = {"mesh": mesh, "mp_policy": MixedPrecisionPolicy(torch.bfloat16, torch.float32)}
if "--offload" in sys.argv:
    options["offload_policy"] = CPUOffloadPolicy()
for module in (*model, model):
    fully_shard(module, **options)
model.to_empty(device="cpu" if "--offload" in sys.argv else "cuda")
for module in model.modules():
    if isinstance(module, nn.Linear | nn.LayerNorm):
        module.reset_parameters()
optimizer = torch.optim.AdamW(model.parameters())
progress = Progress()

while progress.step < 1000:
    for last in (False, True):
        model.set_requires_gradient_sync(last)
        model(torch.randn(4, width, device="cuda")).float().square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    progress.step += 1

saved = progress.step
dcp.save({"progress": progress}, checkpoint_id="checkpoints/now")
dcp.async_save({"progress": progress}, checkpoint_id="checkpoints/later").result()
assert os.path.exists("checkpoints/later/.metadata")
progress.step = -1
dcp.load({"progress": progress}, checkpoint_id="checkpoints/now")
assert progress.step == saved

whole = states.StateDictOptions(full_state_dict=True, cpu_offload=True)
weights = states.get_model_state_dict(model, options=whole)
if dist.get_rank() == 0:
    torch.save(weights, "model.pt")
    weights = torch.load("model.pt", map_location="cpu")
spread = states.StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
states.set_model_state_dict(model, weights, options=spread)
dist.destroy_process_group()
