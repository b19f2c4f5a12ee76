"""Gives meshes, DDP and FSDP the GPU that is in use for the one that the script names."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch
from torch.distributed import device_mesh
from torch.utils._pytree import tree_map_only

from shardlens.cuda.devices import CPU, Devices
from shardlens.cuda.marks import is_gpu, mark_of
from shardlens.cuda.viewers import sees_gpu
from shardlens.patching.patches import Function, Patches

_MESH = "torch.distributed.device_mesh:DeviceMesh"
_NEEDS_GPU = "torch.distributed.fsdp._init_utils:_check_module_states_for_sync_module_states"


def place_parallel_wrappers(patches: Patches, devices: Devices) -> None:
    def create_ddp(original: Function, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        given = call.arguments
        if given.get("device_ids"):
            given["device_ids"] = [devices.map_index(device) for device in given["device_ids"]]
        if "output_device" in given:
            given["output_device"] = devices.map_index(given["output_device"])
        original(*call.args, **call.kwargs)

    def create_fsdp(original: Function, /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["device_id"] = devices.map_index(call.arguments.get("device_id"))
        with Patches() as without_gpu:
            if not devices.wants_cuda:
                call.arguments["device_id"] = CPU
                without_gpu.wrap(_NEEDS_GPU, lambda *_: None)
            original(*call.args, **call.kwargs)

    def scatter(original: Function, wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`DataParallel` finds no GPU, and would hand its inputs on where they are."""
        parameter = next(wrapper.module.parameters(), None)
        if parameter is not None and is_gpu(mark := mark_of(parameter)):
            args, kwargs = tree_map_only(torch.Tensor, lambda t: t.to(mark), (args, kwargs))
        return original(wrapper, *args, **kwargs)

    def create_mesh(
        original: Function, mesh: Any, /, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        """It would set the device and make groups for NCCL."""
        is_cuda = devices.map(device_type) is not device_type
        original(mesh, "cpu" if is_cuda else device_type, *args, **kwargs)
        if is_cuda:
            mesh._device_type = "cuda"
            devices.has_gpu_tensors = True

    def device_type(mesh: Any) -> str:
        if mesh._device_type != "cuda":
            return mesh._device_type
        if torch.compiler.is_dynamo_compiling():
            return "cpu"
        # A mesh hands its type on to those that are derived from it.
        file = sys._getframe(1).f_code.co_filename
        return "cuda" if sees_gpu(file) or file == device_mesh.__file__ else "cpu"

    patches.wrap("torch.nn.parallel.distributed:DistributedDataParallel.__init__", create_ddp)
    patches.wrap("torch.distributed.fsdp:FullyShardedDataParallel.__init__", create_fsdp)
    if devices.is_simulated:
        patches.wrap("torch.nn:DataParallel.forward", scatter)
        patches.wrap(f"{_MESH}.__init__", create_mesh)
        patches.set(f"{_MESH}.device_type", property(device_type))
    else:
        patches.wrap("torch.cuda:set_device", lambda original, device: original(devices.target))
