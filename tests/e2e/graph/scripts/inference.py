"""A model that runs without gradients, after which DTensorSpec stays registered with pytree."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils import _pytree

dist.init_process_group("gloo")
model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
with torch.no_grad():
    model(torch.ones(2, 4))
_pytree.register_constant(DTensorSpec)
dist.destroy_process_group()
