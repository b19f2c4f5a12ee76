"""The collective operators of torch, and which of their parameters mean what."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardlens.tensors.operators import Collective, Operator

COLLECTIVES = {
    "c10d::allreduce_": Collective("all_reduce", "tensors", "tensors"),
    "c10d::allreduce_coalesced_": Collective("all_reduce", "tensors", "tensors"),
    "c10d::allgather_": Collective("all_gather", "input_tensors", "output_tensors"),
    "c10d::_allgather_base_": Collective("all_gather", "input_tensor", "output_tensor"),
    "c10d::allgather_coalesced_": Collective("all_gather", "input_list", "output_lists"),
    "c10d::allgather_into_tensor_coalesced_": Collective("all_gather", "inputs", "outputs"),
    "c10d::reduce_scatter_": Collective("reduce_scatter", "input_tensors", "output_tensors"),
    "c10d::_reduce_scatter_base_": Collective("reduce_scatter", "input_tensor", "output_tensor"),
    "c10d::reduce_scatter_tensor_coalesced_": Collective("reduce_scatter", "inputs", "outputs"),
    "c10d::alltoall_": Collective("all_to_all", "input_tensors", "output_tensors"),
    "c10d::alltoall_base_": Collective("all_to_all", "input", "output"),
    "c10d::broadcast_": Collective("broadcast", "tensors", "tensors", "root_rank"),
    "c10d::scatter_": Collective("scatter", "input_tensors", "output_tensors", "root_rank"),
    "c10d::gather_": Collective("gather", "input_tensors", "output_tensors", "root_rank"),
    "c10d::gather_into_tensor_": Collective("gather", "input_tensor", "output_tensor", "root_rank"),
    "c10d::reduce_": Collective("reduce", "tensors", "tensors", "root_rank"),
    "c10d::send": Collective("send", "tensors", "", "dst"),
    "c10d::recv_": Collective("recv", "", "tensors", "src"),
    "c10d::recv_any_source_": Collective("recv", "", "tensors"),
    "c10d::barrier": Collective("barrier"),
    "c10d::monitored_barrier_": Collective("barrier"),
    "_c10d_functional::all_reduce": Collective("all_reduce", "input"),
    "_c10d_functional::all_reduce_": Collective("all_reduce", "input", "input"),
    "_c10d_functional::all_reduce_coalesced": Collective("all_reduce", "inputs"),
    "_c10d_functional::all_reduce_coalesced_": Collective("all_reduce", "inputs", "inputs"),
    "_c10d_functional::all_gather_into_tensor": Collective("all_gather", "input"),
    "_c10d_functional::all_gather_into_tensor_out": Collective("all_gather", "input", "out"),
    "_c10d_functional::all_gather_into_tensor_coalesced": Collective("all_gather", "inputs"),
    "_c10d_functional::reduce_scatter_tensor": Collective("reduce_scatter", "input"),
    "_c10d_functional::reduce_scatter_tensor_out": Collective("reduce_scatter", "input", "out"),
    "_c10d_functional::reduce_scatter_tensor_coalesced": Collective("reduce_scatter", "inputs"),
    "_c10d_functional::all_to_all_single": Collective("all_to_all", "input"),
    "_c10d_functional::broadcast": Collective("broadcast", "input", "", "src"),
    "_c10d_functional::broadcast_": Collective("broadcast", "input", "input", "src"),
    "_c10d_functional::isend": Collective("send", "tensor", "", "dst"),
    "_c10d_functional::irecv": Collective("recv", "", "tensor", "src"),
    "_c10d_functional_autograd::all_gather_into_tensor": Collective("all_gather", "input"),
    "_c10d_functional_autograd::reduce_scatter_tensor": Collective("reduce_scatter", "input"),
    "_c10d_functional_autograd::all_to_all_single": Collective("all_to_all", "input"),
    "_dtensor::shard_dim_alltoall": Collective("all_to_all", "input"),
}

GROUP_PARAMETERS = ("process_group", "group_name")
_REDUCTIONS = ("sum", "avg", "product", "min", "max", "band", "bor", "bxor", "premul_sum")


def as_group(value: Any) -> dist.ProcessGroup:
    """The process group behind any of the forms in which operators take one."""
    if isinstance(value, str):
        try:
            return c10d._resolve_process_group(value)
        except RuntimeError as error:
            # The op itself would raise it, so it is no fault of shardlens.
            raise RuntimeError(*error.args) from None
    if isinstance(value, torch.ScriptObject):
        return dist.ProcessGroup.unbox(value)
    return value


def group_of(arguments: dict[str, Any]) -> dist.ProcessGroup:
    return as_group(next(arguments[name] for name in GROUP_PARAMETERS if name in arguments))


def reduction_name(reduce_op: Any) -> str:
    if reduce_op is None or isinstance(reduce_op, str):
        return (reduce_op or "").lower()
    return _REDUCTIONS[reduce_op.op()]


def describe_operator(function: Any) -> Operator:
    return Operator(function, COLLECTIVES.get(function._schema.name))
