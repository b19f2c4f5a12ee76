"""Keeps a model's own layers where the `kernels` package would download GPU kernels for them.

transformers asks for that by default, once it finds the model on a GPU.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from shardlens.patching.imports import after_import
from shardlens.patching.patches import Function, Patches


def keep_plain_layers(patches: Patches) -> None:
    def kernelize(_: Function, /, model: Any, *args: Any, **kwargs: Any) -> Any:
        return model

    def adapt(package: ModuleType) -> None:
        # Many projects have a package of their own by this name.
        if hasattr(package, "use_kernel_mapping"):
            patches.wrap("kernels:kernelize", kernelize)

    after_import("kernels", adapt)
