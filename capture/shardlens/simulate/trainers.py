"""Asks the training loops of libraries to stop, each in its own way, once the steps have run."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from shardlens.simulate.imports import Imports
from shardlens.simulate.patches import Function, Patches
from shardlens.simulate.steps import Steps


def stop_trainers(patches: Patches, imports: Imports, steps: Steps) -> None:
    def end_step(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        control.should_training_stop |= steps.done >= steps.wanted
        return control

    def adapt_transformers(module: ModuleType) -> None:
        with patches.feature("the Trainer of transformers"):
            patches.wrap(module.CallbackHandler, "on_step_end", end_step)

    imports.after("transformers.trainer_callback", adapt_transformers)
