"""Reduces torch's forty collective operators to one form: who sends and receives which pieces."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from shardlens.cluster.calls import ANY
from shardlens.cluster.collectives import group_of
from shardlens.tensors.operators import Operator, tensors_in


class Transfer(NamedTuple):
    """One tensor of a collective. What is split between ranks is one view for each member."""

    sends: list[torch.Tensor]
    receives: list[torch.Tensor]


def peer_of(operator: Operator, arguments: dict[str, Any]) -> int:
    """The position of the root or of the other side in the group, or `ANY`."""
    assert operator.collective
    return arguments.get(operator.collective.peer, ANY)


def plan_transfers(operator: Operator, arguments: dict[str, Any], result: Any) -> list[Transfer]:
    """A coalesced operator makes several. `result` is what a functional one returns, else None."""
    assert operator.collective
    kind, sends, receives, _ = operator.collective
    group = group_of(arguments)
    size, is_root = group.size(), group.rank() == peer_of(operator, arguments)
    sent = _items(arguments.get(sends))
    received = _items(arguments.get(receives) if result is None else result)
    if kind == "barrier":
        return []
    if kind in ("send", "recv"):
        return [Transfer(sent, received)]
    if kind == "all_to_all":
        return [_all_to_all(arguments, sent, received, size)]
    if kind == "scatter":
        return [Transfer(sent[0] if is_root else [], received)]
    if kind == "gather":
        return [Transfer(sent, _pieces(received[0], size) if is_root else [])]
    if operator.name.startswith("c10d.allgather_coalesced_"):
        received = [list(pieces) for pieces in zip(*received, strict=True)]
    return [
        Transfer(
            _pieces(one, size) if kind == "reduce_scatter" else [one],
            _pieces(other, size)
            if kind == "all_gather"
            else [other] * (kind != "reduce" or is_root),
        )
        for one, other in zip(sent, received, strict=True)
    ]


def check_sizes(operator: Operator, arguments: dict[str, Any]) -> None:
    """Raises where a rank's own arguments do not fit each other, as every backend does."""
    assert operator.collective
    name, size = operator.function._schema.name, group_of(arguments).size()
    sent, received = (tensors_in(arguments.get(each)) for each in operator.collective[1:3])
    if name == "c10d::_allgather_base_":
        if sent[0].dtype != received[0].dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if sent[0].numel() * size != received[0].numel():
            raise ValueError(
                "output tensor size must be equal to world_size times input tensor size"
            )
    elif name == "c10d::_reduce_scatter_base_":
        if sent[0].dtype != received[0].dtype:
            raise TypeError("input tensor must be the same type as the output tensor.")
        if sent[0].numel() != received[0].numel() * size:
            raise ValueError("input tensor must be the same size as output size times world size")
    elif name == "c10d::alltoall_base_":
        _check_splits(arguments["input_split_sizes"], sent[0], size)
        _check_splits(arguments["output_split_sizes"], received[0], size)
    elif name in ("c10d::allgather_", "c10d::reduce_scatter_", "c10d::alltoall_"):
        for tensors in (sent, received) if "alltoall" in name else (max(sent, received, key=len),):
            if len(tensors) != size:
                raise ValueError(f"the list has {len(tensors)} tensors, but the group {size} ranks")


def all_to_all_bytes(arguments: dict[str, Any], sends: str) -> tuple[list[int], list[int]]:
    """What the rank sends to each member, and what it expects from each."""
    size = group_of(arguments).size()
    if "input_tensors" in arguments:
        sent, received = arguments["input_tensors"], arguments["output_tensors"]
        return [tensor.nbytes for tensor in sent], [tensor.nbytes for tensor in received]

    def split(tensor: torch.Tensor, rows: list[int] | None) -> list[int]:
        row = tensor.shape[1:].numel() * tensor.element_size()
        return [count * row for count in rows] if rows else [tensor.nbytes // size] * size

    source = arguments[sends]
    target = arguments.get("output", source)
    return (
        split(source, arguments.get("input_split_sizes")),
        split(target, arguments.get("output_split_sizes")),
    )


def _check_splits(splits: list[int], tensor: torch.Tensor, size: int) -> None:
    if not splits and len(tensor) % size:
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    if splits and len(splits) != size:
        raise RuntimeError("Number of tensor splits not equal to group size")
    if splits and sum(splits) != len(tensor):
        raise RuntimeError("Split sizes doesn't match total dim 0 size")


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _pieces(value: Any, count: int) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return list(value)
    if value.is_contiguous():
        return list(value.view(-1).tensor_split(count))
    return list(value.tensor_split(count))


def _all_to_all(arguments: dict[str, Any], sent: Any, received: Any, count: int) -> Transfer:
    if "input_tensors" in arguments:
        return Transfer(sent, received)

    def split(tensor: torch.Tensor, sizes: str, dim: str) -> list[torch.Tensor]:
        if arguments.get(sizes):
            return list(tensor.split(list(arguments[sizes])))
        return list(tensor.tensor_split(count, arguments.get(dim, 0)))

    return Transfer(
        split(sent[0], "input_split_sizes", "shard_dim"),
        split(received[0], "output_split_sizes", "gather_dim"),
    )
