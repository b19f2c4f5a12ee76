"""Carries out a local op: for real when it is small, else by its meta kernel alone."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch

from shardlens import guard
from shardlens.patching.limit import SimulationLimit
from shardlens.tensors import made_up
from shardlens.tensors.inference import Operand, infer, infer_selection, selects_by_mask
from shardlens.tensors.operators import Operator
from shardlens.tensors.shape_only import REAL_FLOATS, Arena, Layout, is_large

_call_boxed = torch._C._dispatch_call_boxed
# Operands this small cannot give a large result, unless the op is told a size.
_TINY = 512
# An op without a meta kernel runs on the zeros under shape-only tensors, up to this many bytes.
_REAL_FALLBACK_BYTES = 1 << 28
# On thousands of ranks every shard is small, but there are thousands of them. Once factories have
# made this many real bytes, far fewer floats make a tensor shape-only.
_REAL_BUDGET_BYTES = 1 << 25
_THRIFTY_REAL_FLOATS = 1 << 10
_RUN = object()
"""The plan of an op that is computed for real."""


class Executor:
    """Runs with no dispatch mode active. Plans, the layouts of an op's results, are remembered."""

    def __init__(
        self, arena: Arena, around_custom_op: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._around_custom_op = around_custom_op
        self.arena = arena
        guard.save_as_holes(self.arena.holds)
        self._plans: dict[Hashable, Any] = {}
        self._real_floats = REAL_FLOATS
        self._real_bytes = 0

    def run(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        key: Hashable,
        shape_only: bool,
    ) -> tuple[Any, bool]:
        """Returns the result, and whether it was made up rather than computed.

        `tensors` are the operands, `shape_only` says whether any is, and `key` identifies the
        arguments along with the operands' layouts.
        """
        kind = operator.kind
        if kind == "wait":
            return args[0], False
        if kind == "view" or kind == "read":
            if operator.changes_shape and operator.name == "aten.resize_.default":
                self._make_room(args[0], args[1])
            return operator.run(*args, **kwargs), False
        if shape_only and selects_by_mask(operator, tensors):
            layout = infer_selection(operator, args, self.arena)
            return self._build(layout, operator, args, kwargs, tensors), True
        plan = self._plans.get((key, shape_only))
        if plan is None:
            plan = self._plans[key, shape_only] = self._plan(
                operator, args, kwargs, tensors, shape_only
            )
        if plan is not _RUN:
            if kind == "random":
                torch.rand(1, generator=kwargs.get("generator"))
            return self._build(plan[0], operator, args, kwargs, tensors), True
        try:
            if operator.is_custom:
                # A plain call would reach the mode itself, which is then off for the body.
                with self._around_custom_op():
                    result = _call_boxed(operator.function._handle, *args, **kwargs)
            else:
                result = operator.run(*args, **kwargs)
        except (RuntimeError, ValueError) as error:
            # CUDA has kernels that the CPU lacks, and more ways to scale a product of float8.
            if not isinstance(error, NotImplementedError) and "._scaled_" not in operator.name:
                raise
            plan = self._plans[key, shape_only] = (infer(operator, args, kwargs, tensors),)
            return self._build(plan[0], operator, args, kwargs, tensors), True
        if operator.name == "aten.topk.default":
            made_up.break_ties(operator, args, kwargs, result)
        elif kind == "factory" and not operator.written and isinstance(result, torch.Tensor):
            self._spend(result.numel() * result.element_size())
            if operator.is_empty:
                # Uninitialised memory would make one run differ from the next.
                result.zero_()
        return result, shape_only

    def infer_result(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        key: Hashable,
    ) -> Any:
        """The tensors that a functional collective returns, before anything has arrived in them."""
        if key not in self._plans:
            self._plans[key] = infer(operator, args, kwargs, tensors)
        return self._build(self._plans[key], operator, args, kwargs, tensors)

    def _spend(self, size: int) -> None:
        self._real_bytes += size
        if self._real_bytes > _REAL_BUDGET_BYTES and self._real_floats == REAL_FLOATS:
            self._real_floats = _THRIFTY_REAL_FLOATS
            self._plans.clear()

    def _has_large(self, plan: Any, tensors: list[torch.Tensor]) -> bool:
        if isinstance(plan, Layout):
            return is_large(plan.dtype, plan.span, self._real_floats)
        if isinstance(plan, Operand) and plan.resized:
            return self._has_large(plan.resized, tensors)
        if isinstance(plan, Operand):
            return is_large(tensors[plan.position].dtype, tensors[plan.position].numel())
        return isinstance(plan, list | tuple) and any(self._has_large(p, tensors) for p in plan)

    def _plan(
        self,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
        shape_only: bool,
    ) -> Any:
        if not shape_only and not operator.takes_sizes and all(t.numel() <= _TINY for t in tensors):
            return _RUN
        if "sparse" in operator.name or any(t.layout != torch.strided for t in tensors):
            return _RUN
        if operator.name == "fsdp.all_gather_copy_in.default":
            return _RUN if not shape_only else ((_Slice(args[3] * args[4], args[3]), Operand(-1)),)
        if operator.written and not operator.function._schema.returns:
            large = any(is_large(t.dtype, t.numel()) for t in tensors)
            return (None,) if shape_only or large else _RUN
        try:
            plan = infer(operator, args, kwargs, tensors)
        except SimulationLimit as limit:
            if (
                shape_only
                and sum(t.numel() * t.element_size() for t in tensors) > _REAL_FALLBACK_BYTES
            ):
                raise
            limit.dismiss()
            return _RUN
        except Exception:
            if shape_only:
                raise
            # The real kernel words the error as the user knows it.
            return _RUN
        return (plan,) if shape_only or self._has_large(plan, tensors) else _RUN

    def _build(
        self,
        plan: Any,
        operator: Operator,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        tensors: list[torch.Tensor],
    ) -> Any:
        kind = type(plan)
        if kind is Layout:
            # A made-up mask is not worth its memory.
            is_mask = plan.dtype == torch.bool and plan.span > REAL_FLOATS
            if is_mask or is_large(plan.dtype, plan.span, self._real_floats):
                return self.arena.tensor(plan)
            result = torch.empty_strided(plan.shape, plan.strides, dtype=plan.dtype, device="cpu")
            made_up.fill_result(operator, args, kwargs, result)
            return result
        if kind is Operand:
            if plan.resized:
                tensors[plan.position].set_(
                    self._build(plan.resized, operator, args, kwargs, tensors)
                )
            return tensors[plan.position]
        if kind is _Slice:
            return tensors[-1].narrow(0, plan.start, plan.length)
        if kind is list or kind is tuple:
            return kind(self._build(item, operator, args, kwargs, tensors) for item in plan)
        return plan

    def _make_room(self, tensor: torch.Tensor, shape: list[int]) -> None:
        """The arena's storages cannot grow, and a large real one should not."""
        size = torch.Size(shape).numel() + tensor.storage_offset()
        storage = tensor.untyped_storage()
        grows = size * tensor.element_size() > storage.nbytes()
        if grows and (is_large(tensor.dtype, size) or self.arena.holds(storage)):
            tensor.set_(self.arena.storage(size * tensor.element_size()))


class _Slice(NamedTuple):
    """In a plan: the result is this part of the last operand."""

    start: int
    length: int
