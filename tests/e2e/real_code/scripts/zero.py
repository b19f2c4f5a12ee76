"""DeepSpeed with its own optimizer, at the ZeRO stage that the first argument names."""

import sys

import deepspeed
import torch
import torch.nn.functional as F
from torch import nn

zero = {
    "stage": int(sys.argv[1]),
    "reduce_bucket_size": 100_000,
    "stage3_param_persistence_threshold": 0,
}
if "--offload" in sys.argv:
    zero["offload_optimizer"] = {"device": "cpu"}
config = {
    "train_micro_batch_size_per_gpu": 8,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-3}},
    "zero_optimization": zero,
}
deepspeed.init_distributed()
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32))
data = torch.utils.data.TensorDataset(torch.randn(256, 32), torch.randn(256, 32))
engine, _, loader, _ = deepspeed.initialize(
    model=model, model_parameters=model.parameters(), training_data=data, config=config
)
for x, y in loader:
    out = engine(x.to(engine.device, torch.bfloat16))
    engine.backward(F.mse_loss(out, y.to(engine.device, torch.bfloat16)))
    engine.step()
