"""Makes up the numbers that cannot be computed, such that the script goes on as it really would."""

from __future__ import annotations

import re
from typing import Any

import torch

from shardlens.tensors.operators import Operator, map_tensors

_RANKINGS = ("aten.topk.", "aten.sort.")
_ORDERINGS = ("aten.lt.", "aten.le.", "aten.gt.", "aten.ge.")
_CHOICES = ("aten.argmax.", "aten.argmin.", "aten.max.dim", "aten.min.dim")
_ABOUT_INDICES = re.compile(r"out of (range|bounds)", re.I)
_ABOUT_NUMBERS = re.compile(r"probabilit|singular|positive|assert", re.I)


def may_be_about_values(error: BaseException, made_up: list[torch.Tensor]) -> bool:
    """Whether an op can have failed for the numbers in these operands, and not for a shape."""
    if isinstance(error, IndexError) or _ABOUT_INDICES.search(str(error)):
        return any(not tensor.is_floating_point() for tensor in made_up)
    return bool(made_up and _ABOUT_NUMBERS.search(str(error)))


def fill_result(
    operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any], result: torch.Tensor
) -> None:
    """Fills a small result of an op on shape-only tensors, as if those held ones."""
    if result.is_floating_point() or result.is_complex():
        result.fill_(1)
    elif operator.name.startswith(_RANKINGS + _CHOICES) and result.numel():
        _deal_indices(operator, operator.bind(args, kwargs), result)
    elif operator.name.startswith(_ORDERINGS):
        # Nothing is out of bounds, so a loop that redraws or iterates until then comes to an end.
        result.fill_(False)
    elif operator.is_pointwise and not operator.written:
        ones = map_tensors(lambda tensor: tensor.new_ones(()), args)
        try:
            result.fill_(operator.function(*ones, **kwargs))
        except NotImplementedError:
            result.fill_(1)
    else:
        result.fill_(operator.name.startswith(("aten.all.", "aten._is_all_true.")))


def break_ties(operator: Operator, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Made-up scores are all alike, and `topk` would pick the same experts for every token."""
    scores = args[0]
    if scores.is_floating_point() and scores.numel() and scores.min() == scores.max():
        _deal_indices(operator, operator.bind(args, kwargs), result[1])


def _deal_indices(operator: Operator, arguments: dict[str, Any], result: torch.Tensor) -> None:
    """Deals indices out in turn, so that a router gives every expert its share of tokens."""
    source = arguments["self"]
    dim = arguments.get("dim", -1 if operator.name.startswith(_RANKINGS) else None)
    choices = source.numel() if dim is None or not source.ndim else source.shape[dim]
    if operator.name.startswith(_RANKINGS) and source.ndim:
        result = result.movedim(dim, -1)
    result.copy_(torch.arange(result.numel()).remainder_(choices).view(result.shape))
