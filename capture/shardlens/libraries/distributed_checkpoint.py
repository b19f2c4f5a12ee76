"""Saves and loads checkpoints without moving large tensors, and without other ranks.

A distributed checkpoint is planned and written as if this rank were alone. Its metadata, its
Python objects and its small tensors are real, so a script can load what it has saved.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from shardlens.cluster.peers import Peers
from shardlens.patching.patches import Function, Patches
from shardlens.patching.undeclared import Imports
from shardlens.tensors.shape_only import is_large

_PACKAGE = "torch.distributed.checkpoint"


class Checkpoints:
    def __init__(self, peers: Peers, make_up: Callable[[torch.Tensor], None]) -> None:
        """`make_up` overwrites a tensor with numbers that are not known."""
        self._peers = peers
        self._make_up = make_up
        self._saved_as_safetensors: set[str] = set()

    def install(self, patches: Patches, imports: Imports) -> None:
        def adapt(package: ModuleType) -> None:
            saver = sys.modules[f"{_PACKAGE}.state_dict_saver"]
            loader = sys.modules[f"{_PACKAGE}.state_dict_loader"]
            with patches.feature("distributed checkpoints"):
                patches.wrap(saver, "_save_state_dict", self._save)
                patches.wrap(loader, "_load_state_dict", self._load, everywhere=True)
                patches.wrap(saver, "async_save", _save_at_once, everywhere=True)
                patches.wrap(package.staging.DefaultStager, "__init__", _create_stager)
                # One rank's shards do not cover the tensors.
                patches.wrap(package.default_planner, "_validate_global_plan", _accept_plan)

        imports.after(_PACKAGE, adapt)

    def _save(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = self._alone(original, args, kwargs, "save")

        def write(original: Function, plan: Any, planner: Any) -> Any:
            small = [item for item in plan.items if not _is_large_item(item)]
            return original(dataclasses.replace(plan, items=small), planner)

        if folder := _safetensors_folder(given["storage_writer"]):
            self._saved_as_safetensors |= {folder, os.path.dirname(folder)}
        with Patches() as patches:
            patches.wrap(given["storage_writer"], "write_data", write)
            if hasattr(given["storage_writer"], "thread_count"):
                patches.set(given["storage_writer"], "thread_count", 1)
            return original(**given)

    def _load(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = self._alone(original, args, kwargs, "load")
        if _safetensors_folder(given["storage_reader"]) in self._saved_as_safetensors:
            # Such files have no metadata beside them, and know only of this rank's small shards.
            for leaf in tree_leaves(given["state_dict"]):
                if isinstance(leaf, torch.Tensor) and _is_weights(leaf):
                    self._make_up(leaf.to_local() if isinstance(leaf, DTensor) else leaf)
            return None

        def read(original: Function, plan: Any, planner: Any) -> Any:
            """Weights are left unknown: a simulated run may have saved them."""
            kept = []
            for item in plan.items:
                target = planner.resolve_tensor(item) if item.type.name == "TENSOR" else None
                if target is not None and _is_weights(target):
                    self._make_up(target)
                else:
                    kept.append(item)
            return original(dataclasses.replace(plan, items=kept), planner)

        with Patches() as patches:
            patches.wrap(given["storage_reader"], "read_data", read)
            return original(**given)

    def _alone(self, function: Function, args: Any, kwargs: Any, name: str) -> dict[str, Any]:
        """Returns the arguments for a lone rank. One collective stands for the ranks' planning."""
        given = inspect.signature(function).bind(*args, **kwargs).arguments
        if not given.get("no_dist"):
            group = given.get("process_group") or dist.group.WORLD
            self._peers.on_exchange(f"checkpoint.{name}", "all_gather", group, -1)
        return given | {"no_dist": True}


def _accept_plan(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """torch answers with a boolean or, later, with a list of faults."""
    return inspect.signature(original).return_annotation in (bool, "bool") or []


def _safetensors_folder(storage: Any) -> str | None:
    is_safetensors = any(kind.__name__.startswith("HuggingFace") for kind in type(storage).__mro__)
    return os.path.abspath(storage.path) if is_safetensors else None


def _is_large_item(item: Any) -> bool:
    data = item.tensor_data
    return data is not None and is_large(data.properties.dtype, math.prod(data.chunk.sizes))


def _is_weights(tensor: torch.Tensor) -> bool:
    many = tensor.is_floating_point() and tensor.ndim > 0
    return many or is_large(tensor.dtype, tensor.numel())


def _create_stager(original: Function, stager: Any, /, *args: Any, **kwargs: Any) -> None:
    """It will stage nothing, but would insist on a GPU."""
    with Patches() as pretending:
        pretending.set(torch.accelerator, "is_available", lambda: True)
        pretending.set(torch, "Stream", lambda: None)
        original(stager, *args, **kwargs)


def _save_at_once(_: Function, /, state_dict: Any, **options: Any) -> Any:
    """Staging would copy the weights, and another thread or process would not be simulated."""
    saver = sys.modules[f"{_PACKAGE}.state_dict_saver"]
    stager = options.pop("async_stager", None)
    options.pop("async_checkpointer_type", None)
    done: Future[Any] = Future()
    done.set_result(saver.save(state_dict, **options))
    if getattr(getattr(stager, "_config", None), "use_async_staging", False):
        return saver.AsyncSaveResponse(staging_completion=done, upload_completion=done)
    return done
