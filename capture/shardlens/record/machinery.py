"""Tells the recorder what torch's own machinery is doing: set-up, FSDP2, DDP, regions."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from shardlens.libraries import transformers
from shardlens.patching.patches import Function, Patches
from shardlens.patching.table.record import SET_UP
from shardlens.record.contexts import Place
from shardlens.record.recorder import Recorder

_MESH = "torch.distributed.device_mesh:DeviceMesh"
_FSDP_GROUP = "torch.distributed.fsdp._fully_shard._fsdp_param_group:FSDPParamGroup"
_FSDP_METHODS = "pre_forward post_forward pre_backward post_backward unshard finalize_backward"


def follow_set_up(patches: Patches, recorder: Recorder) -> None:
    def setup() -> contextlib.AbstractContextManager[None]:
        return recorder.contexts.phase("setup")

    for target in SET_UP.each_target():
        # torch's own modules import DTensor's functions by name.
        patches.enclose(target.name, setup, target.module.startswith("torch.distributed.tensor"))
    transformers.enclose_loading(patches, setup)


def follow_meshes(patches: Patches, recorder: Recorder) -> None:
    """A mesh computes with small tensors of ranks, which are no part of the model."""

    def create(original: Function, mesh: Any, /, *args: Any, **kwargs: Any) -> None:
        with torch._C._DisableTorchDispatch():
            original(mesh, *args, **kwargs)
        recorder.meshes.learn_names(mesh)

    def derive(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        with torch._C._DisableTorchDispatch():
            mesh = original(*args, **kwargs)
        recorder.meshes.learn_names(mesh)
        return mesh

    def unrecorded(ranks: Any) -> property:
        get = ranks.fget

        def get_unrecorded(mesh: Any) -> Any:
            if torch.compiler.is_dynamo_compiling():
                return get(mesh)
            with torch._C._DisableTorchDispatch():
                return get(mesh)

        return property(get_unrecorded)

    patches.wrap(f"{_MESH}.__init__", create)
    patches.wrap("torch.distributed.device_mesh:init_device_mesh", derive, everywhere=True)
    for name in ("_create_sub_mesh", "_flatten", "_unflatten", "_concatenate", "from_group"):
        patches.wrap(f"{_MESH}.{name}", derive)
    patches.replace(f"{_MESH}.mesh", unrecorded)


def follow_fsdp(patches: Patches, recorder: Recorder) -> None:
    """Puts a parameter group's backward work, prefetched or not, on the call of its module."""
    contexts, modules = recorder.contexts, recorder.modules
    calls: dict[int, Place] = {}

    def work(original: Function, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not recorder.is_live():
            return original(group, *args, **kwargs)
        owner = modules.id(group.modules[0])
        starts = original.__name__ == "pre_forward"
        if starts and contexts.backward_frame is None:
            calls[id(group)] = Place(
                recorder.stacks.current(sys._getframe()), owner, contexts.region
            )
        with contexts.scope(agent="fsdp", pinned=calls.get(id(group))):
            result = original(group, *args, **kwargs)
        if starts:
            modules.note_members(group.modules[0], owner)
        return result

    patches.enclose(f"{_FSDP_GROUP}.__init__", lambda: contexts.phase("setup"))
    for name in _FSDP_METHODS.split():
        patches.wrap(f"{_FSDP_GROUP}.{name}", work)


def follow_regions(patches: Patches, recorder: Recorder) -> None:
    contexts = recorder.contexts
    regions: dict[tuple[str, str, int], int] = {}
    outer: dict[int, int] = {}

    def region(name: str, kind: str) -> int:
        key = (name, kind, contexts.region)
        if key not in regions:
            record = {"name": name, "kind": kind, "parent": contexts.region}
            regions[key] = recorder.writer.define("region", record)
        return regions[key]

    def enter(original: Function, block: Any) -> Any:
        # torch marks its own machinery too, as "FSDP::all_gather" or "Optimizer.step#AdamW.step".
        if recorder.is_live() and recorder.simulation.code.path_of(
            sys._getframe(2).f_code.co_filename
        ):
            outer[id(block)] = contexts.region
            contexts.region = region(str(block.name), "record_function")
        return original(block)

    def leave(original: Function, block: Any, *error: Any) -> Any:
        contexts.region = outer.pop(id(block), contexts.region)
        return original(block, *error)

    @contextlib.contextmanager
    def annotate(original: Function, annotation_dict: dict[Any, Any]) -> Iterator[None]:
        with original(annotation_dict), contexts.scope(region=contexts.region):
            for key, value in annotation_dict.items():
                contexts.region = region(f"{key}={value}", "annotate")
            yield

    patches.wrap("torch.autograd.profiler:record_function.__enter__", enter)
    patches.wrap("torch.autograd.profiler:record_function.__exit__", leave)
    patches.wrap("torch.fx.traceback:annotate", annotate)
