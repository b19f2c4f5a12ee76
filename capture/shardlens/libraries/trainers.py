"""Asks the training loops of libraries to stop, each in its own way, once the steps have run."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from shardlens.patching.patches import Function, Patches
from shardlens.patching.undeclared import Imports
from shardlens.script.steps import Steps


def stop_trainers(patches: Patches, imports: Imports, steps: Steps) -> None:
    def should_stop() -> bool:
        if enough := steps.are_enough():
            steps.on_loop_end()
        return enough

    def end_step(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        control.should_training_stop |= should_stop()
        return control

    def adapt_transformers(module: ModuleType) -> None:
        with patches.feature("the Trainer of transformers"):
            patches.wrap(module.CallbackHandler, "on_step_end", end_step)

    def end_batch(original: Function, loop: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop.trainer.should_stop |= should_stop()
        return original(loop, *args, **kwargs)

    def adapt_lightning(module: ModuleType) -> None:
        with patches.feature("the Trainer of Lightning"):
            patches.wrap(module._TrainingEpochLoop, "on_advance_end", end_batch)

    imports.after("transformers.trainer_callback", adapt_transformers)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        imports.after(f"{package}.loops.training_epoch_loop", adapt_lightning)
