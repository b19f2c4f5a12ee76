"""Reduces torch's forty collective operators to one form: who sends and receives which pieces."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardlens.cluster.collectives import group_of, reduction_name
from shardlens.cluster.work import completed_work
from shardlens.jobs.validate.backend.program import Collective
from shardlens.patching.limit import SimulationLimit
from shardlens.tensors.operators import Operator, map_tensors, tensors_in


class Transfer(NamedTuple):
    """What is split between ranks is listed as one view for each rank."""

    collective: Collective
    sends: list[torch.Tensor]
    receives: list[torch.Tensor]


def allocate_result(operator: Operator, arguments: dict[str, Any]) -> Any:
    """What a functional collective returns, filled with zeros; None for the other operators."""
    assert operator.collective
    kind, sends, receives, _ = operator.collective
    if receives or kind in ("send", "barrier"):
        return None
    size = group_of(arguments).size()

    def allocate(sent: torch.Tensor) -> torch.Tensor:
        shape = list(sent.shape)
        if "gather_dim" in arguments:
            shape[arguments["gather_dim"]] *= size
            shape[arguments["shard_dim"]] //= size
        elif kind == "all_gather":
            shape[:1] = [size * (shape[0] if shape else 1)]
        elif kind == "reduce_scatter":
            shape[0] //= size
        elif kind == "all_to_all" and arguments["output_split_sizes"]:
            shape[0] = sum(arguments["output_split_sizes"])
        return sent.new_zeros(shape)

    return map_tensors(allocate, arguments[sends])


def result_of(operator: Operator, arguments: dict[str, Any]) -> Any:
    """What an operator that fills its arguments returns."""
    assert operator.collective
    payload = arguments.get(operator.collective.receives, next(iter(arguments.values())))
    results = [
        payload if "Tensor" in str(result.type) else completed_work(tensors_in(payload))
        for result in operator.function._schema.returns
    ]
    return tuple(results) if len(results) > 1 else next(iter(results), None)


def plan_transfers(operator: Operator, arguments: dict[str, Any], result: Any) -> list[Transfer]:
    """A coalesced operator makes several. `result` is from `allocate_result`."""
    assert operator.collective
    kind, sends, receives, peer = operator.collective
    group = group_of(arguments)
    ranks, me = tuple(dist.get_process_group_ranks(group)), group.rank()
    if kind == "barrier":
        return [Transfer(Collective(kind, ranks), [], [])]
    sent = _items(arguments.get(sends))
    received = _items(arguments.get(receives) if result is None else result)
    if kind in ("send", "recv"):
        if not peer:
            raise SimulationLimit("a `recv` from any rank has no fixed outcome", "pass its `src`")
        pair = (ranks[me], ranks[arguments[peer]])
        message = Collective(kind, pair if kind == "send" else pair[::-1], tag=arguments["tag"])
        return [Transfer(message, sent, received)]

    root = arguments[peer] if peer else -1
    collective = Collective(kind, ranks, reduction_name(arguments.get("reduce_op")), root)
    if collective.reduce == "premul_sum":
        raise SimulationLimit(
            "the factor of a pre-multiplied sum cannot be read from torch",
            "multiply the tensor, and reduce it with `ReduceOp.SUM`",
        )
    if kind == "all_to_all":
        return [Transfer(collective, *_all_to_all_pieces(arguments, sent, received, len(ranks)))]
    if kind == "scatter":
        return [Transfer(collective, sent[0] if me == root else [], received)]
    if kind == "gather":
        return [Transfer(collective, sent, _pieces(received[0], len(ranks)) if me == root else [])]
    if operator.name.startswith("c10d.allgather_coalesced_"):
        received = [list(pieces) for pieces in zip(*received, strict=True)]
    return [
        Transfer(
            collective,
            _pieces(one, len(ranks)) if kind == "reduce_scatter" else [one],
            _pieces(other, len(ranks))
            if kind == "all_gather"
            else [other] * (kind != "reduce" or me == root),
        )
        for one, other in zip(sent, received, strict=True)
    ]


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def _pieces(value: Any, count: int) -> list[torch.Tensor]:
    if isinstance(value, list | tuple):
        return list(value)
    if value.is_contiguous():
        return list(value.view(-1).tensor_split(count))
    return list(value.tensor_split(count))


def _all_to_all_pieces(
    arguments: dict[str, Any], sent: list[Any], received: list[Any], count: int
) -> tuple[list[torch.Tensor], list[torch.Tensor]]:
    if "input_tensors" in arguments:
        return sent, received

    def split(tensor: torch.Tensor, sizes: str, dim: str) -> list[torch.Tensor]:
        if arguments.get(sizes):
            return list(tensor.split(list(arguments[sizes])))
        return list(tensor.tensor_split(count, arguments.get(dim, 0)))

    return (
        split(sent[0], "input_split_sizes", "shard_dim"),
        split(received[0], "output_split_sizes", "gather_dim"),
    )
