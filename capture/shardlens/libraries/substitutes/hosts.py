"""The libraries that look for GPU kernels in ways of their own."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

from shardlens.patching.limit import SimulationLimit
from shardlens.patching.patches import Function, Patches

_FLASH = {"flash_attention_2": "flash_attn", "flash_attention_3": "flash_attn_interface"}


def adapt_transformers(patches: Patches, require: Callable[[str], bool]) -> None:
    """It asks the packages' metadata, before it imports one. `require` is that of the finder."""

    def choose(
        original: Function, model: Any, /, attn_implementation: Any, *args: Any, **kwargs: Any
    ) -> Any:
        package = _FLASH.get(attn_implementation)
        if not package or not model._supports_flash_attn or not require(package):
            return original(model, attn_implementation, *args, **kwargs)
        if package == "flash_attn":
            utilities = "transformers.modeling_flash_attention_utils"
            patches.set(f"{utilities}:is_flash_attn_2_available", lambda *_, **__: True)
        return attn_implementation

    model = "transformers.modeling_utils:PreTrainedModel"
    patches.wrap(f"{model}._check_and_adjust_attn_implementation", choose)


def adapt_deepspeed(patches: Patches, tell: Callable[[str], None]) -> None:
    """It compiles each of its ops on first use."""

    def load(_: Function, builder: Any, /, *args: Any, **kwargs: Any) -> Any:
        kernels = importlib.import_module(f"{__package__}.optimizers").DEEPSPEED_OPS
        if builder.name not in kernels:
            raise SimulationLimit(
                f"DeepSpeed's op `{builder.name}` is not simulated",
                "give the target a DeepSpeed configuration that does without it",
            )
        tell("DeepSpeed's optimizer")
        return kernels[builder.name]()

    patches.wrap("deepspeed.ops.op_builder.builder:OpBuilder.load", load)
