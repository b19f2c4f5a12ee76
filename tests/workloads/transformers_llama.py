"""transformers' Llama 3 8B with a feed-forward block of the user's, under FSDP2."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.fsdp import fully_shard
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP


class FeedForward(LlamaMLP):
    def forward(self, x):
        hidden = F.silu(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(hidden)


dist.init_process_group("nccl")
config = LlamaConfig(vocab_size=128256, intermediate_size=14336, num_key_value_heads=8)
with torch.device("meta"):
    model = LlamaForCausalLM(config)
    for layer in model.model.layers:
        layer.mlp = FeedForward(config)
for module in (*model.model.layers, model):
    fully_shard(module)
model.to_empty(device="cuda")
for tensor in (*model.parameters(), *model.buffers()):
    torch.nn.init.constant_(tensor, 0.01)
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(config.vocab_size, (1, 2048), device="cuda")
model(input_ids=tokens, labels=tokens).loss.backward()
optimizer.step()
dist.destroy_process_group()
