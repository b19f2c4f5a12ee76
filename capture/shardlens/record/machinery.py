"""Tells the recorder what torch's own machinery is doing: set-up, FSDP2, DDP, regions."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import torch
from torch import nn
from torch.distributed import device_mesh, fsdp, tensor
from torch.distributed.tensor import parallel
from torch.fx import traceback

from shardlens.patching.patches import Function, Patches
from shardlens.record.contexts import Place
from shardlens.record.recorder import Recorder

_FSDP_METHODS = "pre_forward post_forward pre_backward post_backward unshard finalize_backward"


def follow_set_up(patches: Patches, recorder: Recorder) -> None:
    def setup() -> contextlib.AbstractContextManager[None]:
        return recorder.contexts.phase("setup")

    for owner, name in (
        (tensor, "distribute_tensor"),
        (tensor, "distribute_module"),
        (parallel, "parallelize_module"),
    ):
        patches.enclose(owner, name, setup, everywhere=True)
    for name in ("_apply", "load_state_dict", "apply"):
        patches.enclose(nn.Module, name, setup)
    for name, function in list(vars(nn.init).items()):
        if name.endswith("_") and not name.startswith("_") and callable(function):
            patches.enclose(nn.init, name, setup)
    patches.enclose(nn.parallel.DistributedDataParallel, "__init__", setup)
    patches.enclose(fsdp.FullyShardedDataParallel, "__init__", setup)

    def adapt_state_dicts(module: ModuleType) -> None:
        for verb, what in itertools.product(("get", "set"), ("", "model_", "optimizer_")):
            patches.enclose(module, f"{verb}_{what}state_dict", setup)

    def adapt_transformers(module: ModuleType) -> None:
        """It shards the weights that it loads with the same calls as a forward pass would."""
        with patches.feature("the set-up phase of `from_pretrained`"):
            load = module.PreTrainedModel.from_pretrained.__func__
            in_setup = recorder.contexts.phase("setup")(load)
            patches.set(module.PreTrainedModel, "from_pretrained", classmethod(in_setup))

    recorder.simulation.imports.after("torch.distributed.checkpoint.state_dict", adapt_state_dicts)
    recorder.simulation.imports.after("transformers.modeling_utils", adapt_transformers)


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

    patches.wrap(device_mesh.DeviceMesh, "__init__", create)
    patches.wrap(device_mesh, "init_device_mesh", derive, everywhere=True)
    for name in ("_create_sub_mesh", "_flatten", "_unflatten", "_concatenate", "from_group"):
        patches.wrap(device_mesh.DeviceMesh, name, derive)
    ranks = device_mesh.DeviceMesh.mesh.fget

    def unrecorded_ranks(mesh: Any) -> torch.Tensor:
        if torch.compiler.is_dynamo_compiling():
            return ranks(mesh)
        with torch._C._DisableTorchDispatch():
            return ranks(mesh)

    patches.set(device_mesh.DeviceMesh, "mesh", property(unrecorded_ranks))


def follow_fsdp(patches: Patches, recorder: Recorder) -> None:
    """Puts a parameter group's backward work, prefetched or not, on the call of its module."""
    from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

    contexts, modules = recorder.contexts, recorder.modules
    calls: dict[int, Place] = {}

    def work(original: Function, group: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not recorder.is_live():
            return original(group, *args, **kwargs)
        owner = modules.id(group.modules[0])
        starts = original.__name__ == "pre_forward"
        if starts and contexts.backward_frame is None:
            for parameter in () if id(group) in calls else group.fsdp_params:
                if parameter.offload_to_cpu:
                    shard = recorder.values.of(parameter.sharded_param)
                    recorder.writer.fact("offloaded", value=shard.id)
            calls[id(group)] = Place(
                recorder.stacks.current(sys._getframe()), owner, contexts.region
            )
        with contexts.scope(agent="fsdp", pinned=calls.get(id(group))):
            result = original(group, *args, **kwargs)
        if starts:
            modules.note_members(group.modules[0], owner)
        return result

    patches.enclose(FSDPParamGroup, "__init__", lambda: contexts.phase("setup"))
    for name in _FSDP_METHODS.split():
        patches.wrap(FSDPParamGroup, name, work)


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
    def annotate(original: Function, tags: dict[Any, Any]) -> Iterator[None]:
        with original(tags), contexts.scope(region=contexts.region):
            for key, value in tags.items():
                contexts.region = region(f"{key}={value}", "annotate")
            yield

    patches.wrap(torch.autograd.profiler.record_function, "__enter__", enter)
    patches.wrap(torch.autograd.profiler.record_function, "__exit__", leave)
    patches.wrap(traceback, "annotate", annotate)
