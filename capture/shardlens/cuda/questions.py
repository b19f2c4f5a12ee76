"""Answers `device`, `is_cuda`, `is_pinned` and the like from the marks, under Dynamo too."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch

from shardlens.cuda.devices import Devices
from shardlens.cuda.marks import HOST, PINNED, gpu, is_gpu, is_host, mark_of
from shardlens.cuda.viewers import asker_sees_gpu, sees_gpu
from shardlens.patching.callers import TORCH_FOLDER
from shardlens.patching.patches import Function, Patches

_real_device = torch._C.TensorBase.device.__get__
_ON_HOST = "shardlens_on_host"


def answer_questions(patches: Patches, devices: Devices) -> None:
    def device(tensor: torch.Tensor, depth: int = 1) -> torch.device:
        found = _real_device(tensor)
        if devices.has_gpu_tensors and found == HOST and asker_sees_gpu(sys._getframe(depth)):
            mark = devices.presumed(mark_of(tensor))
            return mark if is_gpu(mark) else found
        return found

    def index(original: Function, tensor: torch.Tensor) -> int:
        found = device(tensor, 2)
        return found.index if found.type == "cuda" else original(tensor)

    def is_pinned(_: Function, tensor: torch.Tensor, /, device: Any = None) -> bool:
        return mark_of(tensor) is PINNED

    def group(original: Function, /, tensorlistlist: Any, with_indices: bool = False) -> Any:
        """torch's C++ sees one device, and optimizers move tensors to the one that it names."""
        if torch.compiler.is_compiling() or not devices.has_gpu_tensors:
            return original(tensorlistlist, with_indices)
        groups: dict[Any, Any] = {}
        for (real, dtype), (lists, indices) in original(tensorlistlist, with_indices).items():
            places = [devices.presumed(mark_of(t)) if real == HOST else real for t in lists[0]]
            for place in dict.fromkeys(places):
                kept = [at for at, each in enumerate(places) if each == place]
                *parts, own = ([c[at] for at in kept] if c else [] for c in (*lists, indices))
                groups[place, dtype] = (parts, own)
        return groups

    patches.set("torch:Tensor.device", _DeviceProperty(device))
    patches.set("torch:Tensor.is_cuda", property(lambda tensor: device(tensor, 2).type == "cuda"))
    patches.set("torch:Tensor.is_cpu", property(lambda tensor: device(tensor, 2).type == "cpu"))
    patches.wrap("torch:Tensor.get_device", index)
    patches.wrap("torch:Tensor.is_pinned", is_pinned)
    grouping = "torch.utils._foreach_utils:_group_tensors_by_device_and_dtype"
    patches.wrap(grouping, group, everywhere=True)
    _answer_dynamo(patches, devices)


def check_conversion_to_numpy(tensor: torch.Tensor) -> None:
    if is_gpu(mark := mark_of(tensor)):
        raise TypeError(
            f"can't convert {mark} device type tensor to numpy. Use Tensor.cpu() to copy the "
            "tensor to host memory first."
        )


def _answer_dynamo(patches: Patches, devices: Devices) -> None:
    """It answers from its own notes on a tensor, without asking the tensor."""

    def answer(name: str, result: Callable[[torch.device], Any]) -> None:
        def read(tensor: Any, translator: Any) -> Any:
            file, device = translator.f_code.co_filename, tensor.device
            is_shown = devices.wants_cuda and sees_gpu(file) and not file.startswith(TORCH_FOLDER)
            if is_shown and device == HOST and not _is_on_host(tensor.as_proxy().node):
                device = gpu(devices.current)
            return device and torch._dynamo.variables.ConstantVariable.create(result(device))

        patches.set(f"torch._dynamo.variables.tensor:TensorVariable.method_attr_{name}", read)

    answer("device", lambda device: device)
    answer("is_cuda", lambda device: device.type == "cuda")
    answer("is_cpu", lambda device: device.type == "cpu")


def _is_on_host(asked: Any) -> bool:
    """Follows the marks of a graph's inputs through its nodes, each node once."""
    if _ON_HOST not in asked.meta:
        for node in asked.graph.nodes:
            if _ON_HOST not in node.meta:
                node.meta[_ON_HOST] = _makes_host_tensor(node)
    return bool(asked.meta[_ON_HOST])


def _makes_host_tensor(node: Any) -> bool:
    if node.op == "placeholder":
        example = getattr(node.meta.get("grapharg"), "example", None)
        return isinstance(example, torch.Tensor) and is_host(mark_of(example))
    if node.target in ("cpu", "cuda"):
        return bool(node.target == "cpu")
    named = node.kwargs.get("device")
    if named is None and node.target == "to" and node.args[1:]:
        named = node.args[1] if isinstance(node.args[1], torch.device | str | int) else None
    if named is not None:
        return str(named) == "cpu"
    operands = node.all_input_nodes
    return bool(operands) and all(operand.meta.get(_ON_HOST) for operand in operands)


class _DeviceProperty(property):
    """Subclasses of `Tensor` recognise the real descriptor, so the class still shows that."""

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        if tensor is None:
            return torch._C.TensorBase.device
        return self.fget(tensor, 2)  # type: ignore[misc, call-arg]
