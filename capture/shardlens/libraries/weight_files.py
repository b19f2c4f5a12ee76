"""Lets `torch.load` read a large file without the numbers of its large tensors."""

from __future__ import annotations

import os
import zipfile
from typing import Any

import torch

from shardlens.cuda.marks import mark_of, set_mark
from shardlens.patching.patches import Function, Patches
from shardlens.tensors.shape_only import Arena, Layout, is_large

_MAPPED_FROM_BYTES = 1 << 26


def install_weight_files(patches: Patches, arena: Arena) -> None:
    def rebuild(original: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            tensor = original(*args, **kwargs)
            is_weights = tensor.is_floating_point() and is_large(tensor.dtype, tensor.numel())
            if not is_weights or tensor.is_meta:
                return tensor
            shape_only = arena.tensor(Layout.of(tensor))
        set_mark(shape_only, mark_of(tensor))
        return shape_only

    def load(original: Function, /, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, str | os.PathLike) and os.path.isfile(f)
        if not (is_path and os.path.getsize(f) >= _MAPPED_FROM_BYTES and zipfile.is_zipfile(f)):
            return original(f, *args, **kwargs)
        with Patches() as dropping_numbers:
            dropping_numbers.wrap("torch._utils:_rebuild_tensor", rebuild)
            return original(f, *args, **kwargs | {"mmap": True})

    patches.wrap("torch:load", load)
