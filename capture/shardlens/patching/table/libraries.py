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
]
