"""Stops the `Trainer` of Lightning in time."""

from __future__ import annotations

from typing import Any

from shardlens.patching.patches import Function, Patches
from shardlens.script.steps import Steps


def stop_trainer(patches: Patches, steps: Steps) -> None:
    def end_batch(original: Function, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop.trainer.should_stop |= steps.should_trainer_stop()
        return original(loop, *args, **kwargs)

    for package in ("lightning.pytorch", "pytorch_lightning"):
        module = f"{package}.loops.training_epoch_loop"
        patches.wrap(f"{module}:_TrainingEpochLoop.on_advance_end", end_batch)
