"""Configurations for torchtitan 0.4, which takes them as functions and has no flags for them."""

from torchtitan.components.data import ConcatThenSplitPackingConfig
from torchtitan.components.data.text_datasets import DATASETS
from torchtitan.config.parallelism import ParallelismConfig
from torchtitan.config.transform import ContextParallelTransform, apply_transforms
from torchtitan.distributed.activation_remat import FullActivationRematConfig
from torchtitan.models.common.attention import FlexInnerAttention
from torchtitan.models.common.attention.cp_attention import AllGatherKVFlexInnerAttention
from torchtitan_recipes.models.llama3 import llama3_8b
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel


def llama(attention="varlen", **degrees):
    parallelism = ParallelismConfig(**degrees)
    return llama3_debugmodel(256, parallelism=parallelism, attn_backend=attention)


def tp():
    return llama(tensor_parallel_degree=2)


def fsdp_tp():
    return llama(tensor_parallel_degree=4)


def flex_without_recomputation():
    config = llama("flex", tensor_parallel_degree=2)
    config.activation_remat = None
    config.model.local_compile_regions = []
    config.debug.spmd_typechecking = True
    return config


def full_recomputation():
    config = llama(tensor_parallel_degree=2)
    config.activation_remat = FullActivationRematConfig()
    return config


def simple_fsdp(config=None):
    from torchtitan.experiments.graph_trainer.configs import to_graph_trainer_config
    from torchtitan.experiments.graph_trainer.llama3.model import GraphTrainerLlama3Model

    return to_graph_trainer_config(config or fsdp_tp(), GraphTrainerLlama3Model.Config)


def simple_fsdp_for_validation():
    """With a global batch, one rank takes the ranks' packed micro-batches in turn."""
    config = llama3_debugmodel(64, parallelism=ParallelismConfig(tensor_parallel_degree=2))
    config = simple_fsdp(config)
    config.model.layers = config.model.layers[:1]
    training = config.training
    training.num_tokens_per_train_step = 2 * training.num_tokens_per_microbatch_per_dp_rank
    return config


def eight_b():
    from torchtitan.models.llama3 import build_model_config

    config = llama3_8b(8192)
    config.parallelism.tensor_parallel_degree = 4
    config.model = build_model_config("8B", seq_len=8192, parallelism=config.parallelism)
    config.hf_assets_path = "tests/assets/tokenizer"
    config.dataloader.dataset = ConcatThenSplitPackingConfig(dataset=DATASETS["c4_test"])
    return config


def experts():
    return deepseek_v3_debugmodel(256, parallelism=ParallelismConfig(expert_parallel_degree=2))


def simple_fsdp_experts():
    from torchtitan.experiments.graph_trainer.configs import to_graph_trainer_config
    from torchtitan.experiments.graph_trainer.deepseek_v3.model import GraphTrainerDeepSeekV3Model

    return to_graph_trainer_config(experts(), GraphTrainerDeepSeekV3Model.Config)


def pipeline():
    config = llama(pipeline_parallel_degree=2, num_pp_microbatches=2)
    config.training.disable_cuda_graphs = True
    return config


def context():
    kernels = {FlexInnerAttention: AllGatherKVFlexInnerAttention}
    config = llama("flex")
    config.parallelism.context_parallel_degree = 2
    return apply_transforms(config, [ContextParallelTransform(inner_attention_map=kernels)])
