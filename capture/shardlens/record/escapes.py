"""Records what happens to tensors and storages without passing through the dispatcher."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor

from shardlens.cuda.questions import check_conversion_to_numpy
from shardlens.cuda.viewers import is_asked_by_worker
from shardlens.patching.callers import called_by_torch
from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder
from shardlens.tensors.shape_only import is_large


def follow_reads(patches: Patches, recorder: Recorder) -> None:
    def read(original: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if original.__name__ == "numpy" and not kwargs.get("force") and not is_asked_by_worker():
            check_conversion_to_numpy(tensor)
        result = original(tensor, *args, **kwargs)
        printing = original.__name__ == "__repr__"
        plain = not isinstance(tensor, DTensor)
        # A DTensor prints its shard as such, which claims nothing about the whole.
        if plain and recorder.is_live() and not (called_by_torch() and printing):
            value = recorder.values.of(tensor)
            if not value.storage.meta:
                name = f"python.{original.__name__.strip('_')}"
                recorder.write_op(recorder.calls.pseudo(name, "read"), [value], [])
            if value.storage.made_up and not printing and recorder.local_ops.on_read:
                recorder.local_ops.on_read(tensor)
        return result

    for name in ("tolist", "numpy", "__repr__"):
        patches.wrap(f"torch:Tensor.{name}", read)


def follow_storages(patches: Patches, recorder: Recorder) -> None:
    """FSDP frees and allocates parameters by resizing their storages. Large ones only pretend."""
    values, arena = recorder.values, recorder.simulation.arena

    def resize(original: Function, untyped: torch.UntypedStorage, size: int) -> Any:
        storage = values.storage_of(untyped)
        if storage is None or storage.meta:
            return original(untyped, size)
        if not arena.holds(untyped):
            was_empty = untyped.nbytes() == 0
            original(untyped, size)
            if was_empty and not is_large(torch.float32, size // 4):
                with torch._C._DisableTorchDispatch():
                    untyped.fill_(0)
        values.resize(storage, size)
        return untyped

    def size(original: Function, untyped: torch.UntypedStorage) -> int:
        storage = values.storage_of(untyped)
        return storage.size if storage and arena.holds(untyped) else original(untyped)

    def count(_: Function, typed: torch.TypedStorage) -> int:
        return typed._untyped_storage.size() // typed._element_size()

    patches.wrap("torch:UntypedStorage.resize_", resize)
    patches.wrap("torch:UntypedStorage.size", size)
    patches.wrap("torch:TypedStorage._size", count)
