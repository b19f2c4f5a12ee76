"""Tells the layouts of an op's results without computing them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from shardlens.patching.limit import SimulationLimit
from shardlens.tensors.operators import Operator, map_tensors
from shardlens.tensors.shape_only import Arena, Layout

_META = torch.device("meta")
_SAME_DTYPE = ("aten.mm.default", "aten.bmm.default", "aten.addmm.default", "aten.baddbmm.default")
_SELECTING = ("aten.index.Tensor", "aten.masked_select.default")


class Operand(NamedTuple):
    """In place of a layout: the result is this operand."""

    position: int
    resized: Layout | None = None
    """What an `out` argument of another shape has become."""


def infer(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[torch.Tensor]
) -> Any:
    """Runs the meta kernel, which raises where the real one would, and describes its result."""
    if operator.name in _SAME_DTYPE and tensors[-2].dtype != tensors[-1].dtype:
        raise RuntimeError(
            "expected mat1 and mat2 to have the same dtype, but got: "
            f"{tensors[-2].dtype} != {tensors[-1].dtype}"
        )
    is_grouped = operator.name == "aten._grouped_mm.default"
    if is_grouped and args[0].dtype == args[1].dtype != torch.bfloat16:
        # CUDA falls back on a loop for these, which the meta kernel does not know.
        narrow = [_on_meta(factor, torch.bfloat16) for factor in args[:2]]
        return infer(operator, (*narrow, *args[2:3]), {}, narrow)._replace(dtype=args[0].dtype)
    operands: list[torch.Tensor] = []

    def to_meta(tensor: torch.Tensor) -> torch.Tensor:
        operands.append(_on_meta(tensor, tensor.dtype))
        return operands[-1]

    def describe(tensor: torch.Tensor) -> Any:
        for position, operand in enumerate(operands if operator.written else ()):
            if operand is tensor:
                is_resized = tensor.shape != tensors[position].shape
                return Operand(position, Layout.of(tensor) if is_resized else None)
        return Layout.of(tensor)

    meta_args, meta_kwargs = map_tensors(to_meta, (args, kwargs))
    if "device" in operator.names[len(args) :]:
        meta_kwargs["device"] = _META
    if "generator" in meta_kwargs:
        meta_kwargs["generator"] = None
    try:
        return map_tensors(describe, operator.function(*meta_args, **meta_kwargs))
    except (NotImplementedError, RuntimeError) as error:
        if isinstance(error, NotImplementedError) or _needs_values(operator, error):
            raise SimulationLimit(
                f"the result of `{operator.name}` cannot be told without computing it",
                "give a custom operator a fake kernel with `register_fake`, or use a smaller size",
            ) from error
        raise


def selects_by_mask(operator: Operator, tensors: list[torch.Tensor]) -> bool:
    return operator.name in _SELECTING and any(t.dtype == torch.bool for t in tensors[1:])


def infer_selection(operator: Operator, args: tuple[Any, ...], arena: Arena) -> Layout:
    """The result's size follows from the mask's numbers. A shape-only mask selects all."""

    def count(mask: torch.Tensor) -> int:
        return mask.numel() if arena.holds(mask.untyped_storage()) else int(mask.count_nonzero())

    source, picks = args
    if isinstance(picks, torch.Tensor):
        repeats = torch.broadcast_shapes(source.shape, picks.shape).numel() // max(picks.numel(), 1)
        size = count(picks) * repeats
        return Layout(source.dtype, (size,), (1,), size)
    indices: list[torch.Tensor | None] = []
    for pick in picks:
        if pick is None or pick.dtype != torch.bool:
            indices.append(pick)
        elif pick.shape == source.shape[len(indices) : len(indices) + pick.ndim]:
            indices += [torch.empty(count(pick), dtype=torch.int64, device=_META)] * pick.ndim
        else:
            raise IndexError(
                f"The shape of the mask {list(pick.shape)} does not match the shape of the indexed "
                f"tensor {list(source.shape)} at index {len(indices)}"
            )
    return infer(operator, (source, indices), {}, [])


def _on_meta(tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=dtype, device=_META)


def _needs_values(operator: Operator, error: RuntimeError) -> bool:
    text = str(error).lower()
    dynamic = torch.Tag.dynamic_output_shape in operator.function.tags
    return "meta" in text or "fake impl" in text or (dynamic and "index" not in operator.name)
