"""Context parallelism around ordinary attention."""

import sys

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import context_parallel
from torch.nn.attention import SDPBackend, sdpa_kernel

length = int(sys.argv[1])
mesh = init_device_mesh("cuda", (4,), mesh_dim_names=("cp",))
torch.manual_seed(0)
projection = fully_shard(torch.nn.Linear(32, 96, device="cuda", dtype=torch.bfloat16), mesh=mesh)
x = torch.randn(2, length, 32, device="cuda", dtype=torch.bfloat16)
in_ring = context_parallel(mesh, buffers=[x], buffer_seq_dims=[1])
with sdpa_kernel(SDPBackend.FLASH_ATTENTION), in_ring:
    q, k, v = projection(x).view(2, -1, 3, 2, 16).permute(2, 0, 3, 1, 4)
    attended = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert attended.shape == (2, 2, length // 4, 16)
    attended.sum().backward()
