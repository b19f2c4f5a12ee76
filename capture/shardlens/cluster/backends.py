"""Knows which backend the script chose for each group, and refuses what that one would.

The checks and their messages follow torch's `ProcessGroupNCCL.cpp` and `Ops.cpp`.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
import torch.distributed as dist

from shardlens.cluster.collectives import group_of, reduction_name
from shardlens.cuda.devices import Devices
from shardlens.tensors.operators import Operator, tensors_in

NCCL = "nccl"
GLOO = "gloo"
"""Also stands for MPI and the rest, which work from the host and match messages by tag."""

_NCCL_LACKS = {
    torch.int16: "Short",
    torch.uint16: "UInt16",
    torch.uint32: "UInt32",
    torch.uint64: "UInt64",
}
_NOT_REDUCED_BY_NCCL = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
_BITWISE = ("band", "bor", "bxor")
_CONTIGUOUS = {
    "c10d::allreduce_": ("tensors",),
    "c10d::broadcast_": ("tensors",),
    "c10d::reduce_": ("tensors",),
    "c10d::allgather_": ("input_tensors",),
    "c10d::_allgather_base_": ("input_tensor", "output_tensor"),
    "c10d::reduce_scatter_": ("output_tensors",),
    "c10d::alltoall_": ("input_tensors", "output_tensors"),
    "c10d::alltoall_base_": ("input", "output"),
}
_DENSE = {
    "c10d::send": "Tensors for P2P must be non-overlapping and dense",
    "c10d::recv_": "Tensors for P2P must be non-overlapping and dense",
    "c10d::allreduce_coalesced_": "Tensors must be non-overlapping and dense",
}
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.channels_last_3d)


class Backends:
    def __init__(self, devices: Devices) -> None:
        self.connects_eagerly = False
        """The script gave `init_process_group` a `device_id`."""
        self._devices = devices
        self._asked: dict[str | None, str] = {}

    def choose(self, group_name: str | None, backend: str) -> None:
        """Under None is the world's, which begins a new set of groups. It may be empty."""
        if group_name is None:
            self._asked.clear()
        self._asked[group_name] = sys.intern(backend.lower())  # torch compares with `is`.

    def asked_for(self, group: dist.ProcessGroup | None) -> str:
        """As the script spelled it; empty if it left the choice to torch."""
        name = None if group is None else group.group_name
        return self._asked.get(name) or self._asked.get(None, "")

    def for_call(self, operator: Operator, arguments: dict[str, Any]) -> str:
        """Empty if the group has none for the tensors' device. A barrier has no tensors."""
        on_host, on_gpu = self._by_device(group_of(arguments))
        tensors = _operands(operator, arguments)
        if not tensors:
            return on_gpu or on_host
        return on_gpu if self._is_on_gpu(tensors[0]) else on_host

    def refusal(self, operator: Operator, arguments: dict[str, Any]) -> RuntimeError:
        """For a call that has no backend."""
        device = "cuda" if self._is_on_gpu(_operands(operator, arguments)[0]) else "cpu"
        return RuntimeError(f"No backend type associated with device type {device}")

    def for_objects(self, group: dist.ProcessGroup) -> str:
        on_host, on_gpu = self._by_device(group)
        return on_host or on_gpu

    def refuse_as_nccl(self, operator: Operator, arguments: dict[str, Any]) -> None:
        name, tensors = operator.function._schema.name, _operands(operator, arguments)
        if name == "c10d::recv_any_source_":
            self.refuse_any_source(NCCL)
        if name == "c10d::allgather_coalesced_":
            raise NotImplementedError("ProcessGroupNCCL does not support allgather_coalesced")
        checked = tensors_in([arguments[parameter] for parameter in _CONTIGUOUS.get(name, ())])
        if not all(map(self._is_on_gpu, checked)):
            raise ValueError("Tensors must be CUDA and dense")
        if not all(map(_is_contiguous, checked)):
            raise ValueError("Tensors must be contiguous")
        if name in _DENSE and not all(map(_is_dense, tensors)):
            raise ValueError(_DENSE[name])
        if tensors:
            _refuse_numbers(tensors[0].dtype, reduction_name(arguments.get("reduce_op")))

    @staticmethod
    def refuse_any_source(backend: str) -> None:
        if backend == NCCL:
            raise NotImplementedError("ProcessGroupNCCL does not support recvAnysource")

    def _is_on_gpu(self, tensor: torch.Tensor) -> bool:
        return self._devices.wants_cuda and self._devices.is_on_gpu(tensor)

    def _by_device(self, group: dist.ProcessGroup | None) -> tuple[str, str]:
        """For the host and for the GPU. Left to itself, torch takes the accelerator's alone."""
        asked = self.asked_for(group) or (NCCL if self._devices.wants_cuda else GLOO)
        if ":" in asked:
            named = dict(pair.strip().split(":") for pair in asked.split(","))
            on_host, on_gpu = named.get("cpu", ""), named.get("cuda", "")
            return on_host and GLOO, on_gpu and (NCCL if NCCL in on_gpu else GLOO)
        return ("", NCCL) if NCCL in asked else (GLOO, GLOO)


def _operands(operator: Operator, arguments: dict[str, Any]) -> list[torch.Tensor]:
    assert operator.collective
    return tensors_in([arguments.get(name) for name in operator.collective[1:3]])


def _refuse_numbers(dtype: torch.dtype, reduction: str) -> None:
    if dtype in _NCCL_LACKS:
        raise TypeError(
            f"Input tensor data type is not supported for NCCL process group: {_NCCL_LACKS[dtype]}"
        )
    if reduction in _BITWISE:
        raise ValueError(f"Cannot use ReduceOp.{reduction.upper()} with NCCL")
    if reduction == "avg" and dtype == torch.bool:
        raise TypeError("Cannot use ReduceOp.AVG with boolean inputs")
    if reduction and dtype in _NOT_REDUCED_BY_NCCL:
        raise RuntimeError("Unsupported Float8 type for NCCL reduction")


def _is_contiguous(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout == torch.strided
    return not is_strided or any(tensor.is_contiguous(memory_format=kind) for kind in _FORMATS)


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether some order of its dimensions makes it contiguous."""
    expected = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride != expected:
            return not tensor.numel()
        expected *= size
    return True
