"""Spares DTensor from deciding the same thing for every layer of a foreach op."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema

Decide = Callable[[Any], Any]

_PREFIXES = ("aten._foreach_", "aten._fused_adam", "aten._fused_sgd", "aten._amp_foreach_")


def decide_once_per_column(decide: Decide) -> Decide:
    """A column is the same position of all lists. torch decides each on its own, at great cost."""

    def decide_distinct(schema: Any) -> Any:
        if not str(schema.op).startswith(_PREFIXES) or not _is_list(schema.args_schema[0]):
            return decide(schema)
        count = len(schema.args_schema[0])
        lists = [a for a in schema.args_schema if _is_list(a) and len(a) == count]
        distinct: dict[tuple[Any, ...], int] = {}
        kept: list[int] = []
        positions = []
        for index, column in enumerate(zip(*lists, strict=True)):
            # Scalars, such as Adam's step sizes, have no say beyond their type.
            key = tuple(item if isinstance(item, DTensorSpec) else type(item) for item in column)
            try:
                positions.append(distinct.setdefault(key, len(kept)))
            except TypeError:  # Symbolic sizes have no hash.
                return decide(schema)
            if len(distinct) > len(kept):
                kept.append(index)
        if len(kept) == count:
            return decide(schema)
        decision = decide(_select(schema, count, kept))
        outputs, inputs = decision.output_spec, decision.redistribute_schema
        return dataclasses.replace(
            decision,
            output_spec=_pick(outputs, len(kept), positions),
            redistribute_schema=inputs and _select(inputs, len(kept), positions),
        )

    return decide_distinct


def _select(schema: Any, length: int, positions: list[int]) -> Any:
    args = tuple(_pick(argument, length, positions) for argument in schema.args_schema)
    return OpSchema(schema.op, args, schema.kwargs_schema, schema.schema_info)


def _pick(value: Any, length: int, positions: list[int]) -> Any:
    if _is_list(value) and len(value) == length:
        return type(value)(value[position] for position in positions)
    return value


def _is_list(value: Any) -> bool:
    return isinstance(value, list | tuple)
