"""Stops the `Trainer` of transformers in time, and tells its loading from a forward pass."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from shardlens.patching.patches import Function, Patches
from shardlens.script.steps import Steps


def stop_trainer(patches: Patches, steps: Steps) -> None:
    def end_step(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        control = original(*args, **kwargs)
        control.should_training_stop |= steps.should_trainer_stop()
        return control

    patches.wrap("transformers.trainer_callback:CallbackHandler.on_step_end", end_step)


def enclose_loading(patches: Patches, scope: Callable[[], AbstractContextManager[None]]) -> None:
    """`from_pretrained` shards the weights with the same calls as a forward pass would."""
    patches.enclose("transformers.modeling_utils:PreTrainedModel.from_pretrained", scope)
