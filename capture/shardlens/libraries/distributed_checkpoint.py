"""`torch.distributed.checkpoint`: saves and loads without moving large tensors.

The ranks that run plan and write a checkpoint together. Its metadata, its Python objects and its
small tensors are real, so a script can load what it has saved.
"""

from __future__ import annotations

import dataclasses
import inspect
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves

from shardlens.cluster.objects import Objects
from shardlens.patching.patches import Function, Patches
from shardlens.tensors.operators import PLAIN_TENSORS
from shardlens.tensors.shape_only import is_large

_PACKAGE = "torch.distributed.checkpoint"


class Checkpoints:
    def __init__(
        self,
        objects: Objects,
        make_up: Callable[[torch.Tensor], None],
        is_made_up: Callable[[torch.Tensor], bool],
        is_mirrored: bool,
    ) -> None:
        """`make_up` overwrites a tensor with numbers that are not known."""
        self._is_made_up = is_made_up
        self._is_mirrored = is_mirrored
        self._unknown: set[str] = set()
        """The keys under which this run has saved no true numbers, or only some."""
        self._objects = objects
        self._make_up = make_up
        self._saved_as_safetensors: set[str] = set()

    def install(self, patches: Patches) -> None:
        patches.wrap(f"{_PACKAGE}.state_dict_saver:_save_state_dict", self._save)
        patches.wrap(f"{_PACKAGE}.state_dict_loader:_load_state_dict", self._load, everywhere=True)
        patches.wrap(f"{_PACKAGE}.state_dict_saver:async_save", _save_at_once, everywhere=True)
        patches.wrap(f"{_PACKAGE}.staging:DefaultStager.__init__", _create_stager)

    def _save(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        writer = given["storage_writer"]

        def write(original: Function, plan: Any, planner: Any) -> Any:
            small = [item for item in plan.items if not _is_large_item(item)]
            # The planner has all of this rank's tensors, also those that another rank writes.
            for key, leaf in getattr(planner, "state_dict", {}).items():
                if isinstance(leaf, torch.Tensor) and self._is_unknown(leaf):
                    self._unknown.add(key)
            return original(dataclasses.replace(plan, items=small), planner)

        if folder := _safetensors_folder(writer):
            self._saved_as_safetensors |= {folder, os.path.dirname(folder)}
        with Patches() as patches, self._together(given, "save", patches):
            patches.wrap_own(writer, "write_data", write)
            if hasattr(writer, "thread_count"):
                patches.set_own(writer, "thread_count", 1)
            return original(**given)

    def _load(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments

        def read(original: Function, plan: Any, planner: Any) -> Any:
            """Only the numbers of small tensors are read, if this run did not make them up."""
            kept, stored = [], getattr(planner, "metadata", None)
            for item in plan.items:
                target = planner.resolve_tensor(item) if item.type.name == "TENSOR" else None
                if target is not None and self._is_left_out(target, item.storage_index.fqn, stored):
                    self._make_up(target)
                else:
                    kept.append(item)
            return original(dataclasses.replace(plan, items=kept), planner)

        with Patches() as patches, self._together(given, "load", patches):
            if _safetensors_folder(given["storage_reader"]) not in self._saved_as_safetensors:
                patches.wrap_own(given["storage_reader"], "read_data", read)
                return original(**given)
        # Such files have no metadata beside them, and know only of small shards.
        for leaf in tree_leaves(given["state_dict"]):
            if isinstance(leaf, torch.Tensor) and _is_weights(leaf):
                self._make_up(leaf.to_local() if isinstance(leaf, DTensor) else leaf)
        return None

    def _is_unknown(self, saved: torch.Tensor) -> bool:
        if isinstance(saved, DTensor):
            return self._is_mirrored or self._is_made_up(saved._local_tensor)
        return type(saved) not in PLAIN_TENSORS or self._is_made_up(saved)

    def _is_left_out(self, target: torch.Tensor, key: str, stored: Any) -> bool:
        whole = getattr(stored, "state_dict_metadata", {}).get(key)
        is_small = whole is not None and not is_large(target.dtype, math.prod(whole.size))
        return _is_weights(target) and (key in self._unknown or not is_small)

    def _together(
        self, given: dict[str, Any], name: str, patches: Patches
    ) -> AbstractContextManager[None]:
        """One collective stands for the ranks' planning. If some do not come, this one is alone."""
        if not given.get("no_dist"):
            group = given.get("process_group") or dist.group.WORLD
            _, met = self._objects.exchange(f"checkpoint.{name}", "all_gather", group, sent=[None])
            given["no_dist"] = met.derailed or given.get("coordinator_rank", 0) in met.absent
            if met.derailed or met.absent:
                # The shards of the ranks that are here do not cover the tensors.
                patches.wrap(f"{_PACKAGE}.default_planner:_validate_global_plan", _accept_plan)
        return self._objects.among_running_ranks("checkpoint")


def follow_saves(patches: Patches, on_save: Callable[[dict[str, Any], str], None]) -> None:
    """`on_save` gets the state and the folder of a checkpoint that all ranks write together."""

    def save(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if _is_joint(given):
            on_save(given["state_dict"], str(getattr(given["storage_writer"], "path", "")))
        return original(*args, **kwargs)

    patches.wrap(f"{_PACKAGE}.state_dict_saver:_save_state_dict", save)


def _is_joint(given: dict[str, Any]) -> bool:
    """Another planner may give the ranks' tensors other keys."""
    planner = given.get("planner")
    return (
        not given.get("no_dist")
        and given.get("use_collectives", True)
        and given.get("process_group") in (None, dist.group.WORLD)
        and (planner is None or type(planner).__module__ == f"{_PACKAGE}.default_planner")
    )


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
        pretending.set("torch.accelerator:is_available", lambda: True)
        pretending.set("torch:Stream", lambda: None)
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
