"""Fine-tunes the model in a folder, parallelized in one of the usual ways."""

import resource
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader, DistributedSampler
from transformers import AutoModelForCausalLM

folder, way = sys.argv[1:]
torch.manual_seed(0)
samples = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (64, 32))]


def train(model, loader, optimizer, backward=torch.Tensor.backward):
    model.train()
    for batch in loader:
        loss = model(**{name: ids.to("cuda") for name, ids in batch.items()}).loss
        backward(loss)
        optimizer.step()
        optimizer.zero_grad()


def by_hand():
    dist.init_process_group("nccl")
    mesh = init_device_mesh("cuda", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).cuda()
    model.gradient_checkpointing_enable()
    plan = {"self_attn.[qkv]_proj": ColwiseParallel(), "self_attn.o_proj": RowwiseParallel()}
    if model.config.model_type == "llama":
        plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
        plan |= {"mlp.down_proj": RowwiseParallel()}
    options = {"mesh": mesh["dp"], "mp_policy": MixedPrecisionPolicy(torch.bfloat16)}
    for layer in model.model.layers:
        fully_shard(parallelize_module(layer, mesh["tp"], plan), **options)
    fully_shard(model, **options)
    sampler = DistributedSampler(samples, mesh["dp"].size(), mesh.get_local_rank("dp"))
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)
    train(model, DataLoader(samples, 2, sampler=sampler), optimizer)


def own_plan():
    from transformers.distributed import DistributedConfig

    config = DistributedConfig(tp_size=2, **{"ep_size": 2} if way == "own_experts" else {})
    model = AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)
    train(model, DataLoader(samples, 2), torch.optim.AdamW(model.parameters(), foreach=False))
    model.save_pretrained("tuned")


def accelerated():
    from accelerate import Accelerator, FullyShardedDataParallelPlugin

    plugin = None
    if way == "accelerate_fsdp":
        plugin = FullyShardedDataParallelPlugin(
            fsdp_version=2, auto_wrap_policy="transformer_based_wrap"
        )
    accelerator = Accelerator(mixed_precision="bf16", fsdp_plugin=plugin)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters())
    train(*accelerator.prepare(model, DataLoader(samples, 2), optimizer), accelerator.backward)
    accelerator.save_state("state")
    accelerator.end_training()


def trainer():
    from transformers import Trainer, TrainingArguments

    options = TrainingArguments(
        "output", per_device_train_batch_size=2, gradient_accumulation_steps=2, bf16=True
    )
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    Trainer(model, options, train_dataset=samples).train()


ways = {"by": by_hand, "own": own_plan, "accelerate": accelerated, "trainer": trainer}
ways[way.partition("_")[0]]()
assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss < 2 << 20, "the weights were read"
