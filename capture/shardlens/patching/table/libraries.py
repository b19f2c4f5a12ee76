"""The patches of `libraries/`."""

from shardlens.patching.features import Feature

FEATURES = [
    Feature(
        "the Trainer of transformers",
        "the run ends inside its loop, and the lines after it are not reached",
        {"transformers.trainer_callback": "CallbackHandler.on_step_end"},
    ),
    Feature(
        "the set-up phase of `from_pretrained`",
        "the collectives that load the weights count as those of the forward pass",
        {"transformers.modeling_utils": "PreTrainedModel.from_pretrained"},
        essential=True,
    ),
    Feature(
        "the Trainer of Lightning",
        "the run ends inside its loop, and the lines after it are not reached",
        {
            "lightning.pytorch.loops.training_epoch_loop": "_TrainingEpochLoop.on_advance_end",
            "pytorch_lightning.loops.training_epoch_loop": "_TrainingEpochLoop.on_advance_end",
        },
    ),
    Feature(
        "data loading without workers",
        "the workers are started, which takes longer",
        {
            "torch.utils.data": "DataLoader._get_iterator DataLoader.__iter__ get_worker_info",
            "torch.utils.data.dataloader": "_BaseDataLoaderIter.__next__",
            "torchdata.stateful_dataloader": """StatefulDataLoader._get_iterator
                StatefulDataLoader.__init__ StatefulDataLoader.__iter__""",
        },
    ),
    Feature(
        "loading weights without their numbers",
        "a large checkpoint is read in full",
        {"torch": "load", "torch._utils": "_rebuild_tensor"},
    ),
    Feature(
        "models that take kernels from the Hub",
        "the run ends when one is to be downloaded",
        {"kernels": "kernelize"},
    ),
    Feature(
        "the substitute for flash-attn in transformers",
        "a model that asks for it is refused",
        {
            "transformers.modeling_utils": "PreTrainedModel._check_and_adjust_attn_implementation",
            "transformers.modeling_flash_attention_utils": "is_flash_attn_2_available",
        },
    ),
    Feature(
        "the substitutes for DeepSpeed's optimizers",
        "DeepSpeed tries to compile them for a GPU",
        {"deepspeed.ops.op_builder.builder": "OpBuilder.load"},
    ),
    Feature(
        "the set-up of ZeRO 3's prefetching",
        "the broadcasts that check its order once count for the step",
        {"deepspeed.runtime.zero.partitioned_param_coordinator": "assert_ints_same_as_other_ranks"},
    ),
    Feature(
        "safetensors",
        "its files are read and written in full, and cannot be loaded onto a GPU",
        {"safetensors": "safe_open", "safetensors.torch": "save_file"},
    ),
]
