"""Remembers how DTensor carried out an op, so that the next layer's need not go through it.

Most ops on DTensors are one local op on the shards, whose results get new specs. All of that
follows from the op, its arguments, and its operands' specs and shards' layouts.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardlens.cuda.marks import Mark
from shardlens.patching import resolution
from shardlens.patching.patches import Function, Patches
from shardlens.patching.table.record import RECIPES
from shardlens.record.calls import Call
from shardlens.record.local_ops import LocalOps
from shardlens.record.values import Value
from shardlens.record.writer import Writer
from shardlens.tensors.operators import Operator, map_tensors, tensors_in


class LocalCall(NamedTuple):
    """What `LocalOps.run` was given, without the tensors: to hold one would lengthen its life."""

    operator: Operator
    call: Call
    args: tuple[Any, ...]
    """With None at the `positions` of the tensors."""
    positions: list[int]
    kwargs: dict[str, Any]
    asked: Mark | None


class Recipe(NamedTuple):
    local: LocalCall
    specs: list[Any] | None
    """Those of the results, in order. None for an op in place."""
    is_view: bool


class Recipes:
    def __init__(self, patches: Patches, writer: Writer, local_ops: LocalOps) -> None:
        self.is_learning = False
        self._writer = writer
        self._local_ops = local_ops
        self._recipes: dict[Hashable, Recipe] = {}
        self._last: tuple[LocalCall, list[int], list[int]] | None = None
        """The newest local op, and the identities of its operands and of its results."""
        self._is_supported = resolution.require(RECIPES)

        def forget(original: Function) -> None:
            self._recipes.clear()
            original()

        patches.wrap("torch._C:_clear_DTensor_sharding_propagator_cache", forget)

    def applies_to(self, operator: Operator) -> bool:
        """A handler may do anything, and `loss_parallel` and its like install them for a while."""
        return (
            self._is_supported
            and operator.is_repeatable
            and operator.function not in DTensor._op_dispatcher._custom_op_handlers
        )

    def run(
        self,
        key: Hashable,
        operands: list[Any],
        shards: list[torch.Tensor],
        inputs: list[Value],
        dispatch: Callable[[], Any],
    ) -> Any:
        """`inputs` are the values of the operands' shards. `dispatch` hands the op to DTensor."""
        recipe = self._recipes.get(key)
        if recipe is None:
            return self._learn(key, operands, shards, dispatch)
        (operator, call, template, positions, kwargs, asked), specs, is_view = recipe
        args = [*template]
        for position, shard in zip(positions, shards, strict=True):
            args[position] = shard
        result = self._local_ops.run(operator, call, (*args,), kwargs, shards, inputs, asked)
        if specs is None:
            return operands[0]
        base = operands[0] if is_view else None
        if type(result) is torch.Tensor:
            return _wrap(result, specs[0], base)
        remaining = iter(specs)
        return map_tensors(lambda shard: _wrap(shard, next(remaining), base), result)

    def note(
        self,
        operator: Operator,
        call: Call,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        asked: Mark | None,
        result: Any,
    ) -> None:
        """To be told of each local op while `is_learning`."""
        positions = [at for at, value in enumerate(args) if isinstance(value, torch.Tensor)]
        self._last = None
        if len(positions) == len(tensors):
            template = tuple(None if at in positions else value for at, value in enumerate(args))
            local = LocalCall(operator, call, template, positions, kwargs, asked)
            self._last = local, [*map(id, tensors)], [*map(id, tensors_in(result))]

    def _learn(
        self,
        key: Hashable,
        operands: list[Any],
        shards: list[torch.Tensor],
        dispatch: Callable[[], Any],
    ) -> Any:
        ops, spec = self._writer.ops, operands[0]._spec
        outer, self.is_learning, self._last = self.is_learning, True, None
        try:
            result = dispatch()
        finally:
            self.is_learning = outer
        results: list[Any] = tensors_in(result)
        is_one_op = self._writer.ops == ops + 1 and operands[0]._spec is spec
        if not (self._last and is_one_op and {*map(type, results)} == {DTensor}):
            return result
        local, given, returned = self._last
        if given == [*map(id, shards)] and returned == [id(r._local_tensor) for r in results]:
            specs = None if result is operands[0] else [each._spec for each in results]
            is_view = results[0].untyped_storage() is operands[0].untyped_storage()
            self._recipes[key] = Recipe(local, specs, is_view)
        return result


def _wrap(shard: torch.Tensor, spec: Any, base: DTensor | None) -> DTensor:
    # `__init__` only serves tracers.
    result = DTensor.__new__(DTensor, shard, spec, requires_grad=shard.requires_grad)
    if base is not None:
        torch._functionalize_unsafe_set(result, base)
    return result
