"""A GPT of megatron-core on tp=2, with its own data parallelism, schedule and checkpoint."""

import os

import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import model_parallel_cuda_manual_seed
from megatron.core.transformer import TransformerConfig

LENGTH = 16
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
parallel_state.initialize_model_parallel(min(2, dist.get_world_size()))
torch.manual_seed(0)
model_parallel_cuda_manual_seed(0)
config = TransformerConfig(
    num_layers=2,
    hidden_size=16,
    num_attention_heads=4,
    use_cpu_initialization=True,
    tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
    finalize_model_grads_func=finalize_model_grads,
)
gpt = GPTModel(config, get_gpt_layer_local_spec(), 64, LENGTH).cuda()
model = DistributedDataParallel(config, DistributedDataParallelConfig(), gpt)
optimizer = get_megatron_optimizer(OptimizerConfig(lr=1e-3), [model])
data = torch.Generator().manual_seed(parallel_state.get_data_parallel_rank())


def forward_step(_, model):
    tokens = torch.randint(64, (2, LENGTH + 1), generator=data).cuda()
    positions = torch.arange(LENGTH, device="cuda").expand(len(tokens), -1)
    hidden = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool, device="cuda").triu(1)
    losses = model(tokens[:, :-1], positions, hidden, labels=tokens[:, 1:])
    return losses, lambda losses: (losses.mean(), {})


for _ in range(100):
    model.zero_grad_buffer()
    optimizer.zero_grad()
    get_forward_backward_func()(
        forward_step_func=forward_step,
        data_iterator=None,
        model=model,
        num_microbatches=1,
        seq_length=LENGTH,
        micro_batch_size=2,
    )
    optimizer.step()

os.makedirs("checkpoint", exist_ok=True)
dist_checkpointing.save(gpt.sharded_state_dict(), "checkpoint")
gpt.load_state_dict(dist_checkpointing.load(gpt.sharded_state_dict(), "checkpoint"))
