"""Makes a sharded run draw the numbers that an unsharded one draws."""

from __future__ import annotations

import contextlib
import zlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.nn import functional

from shardlens.jobs.validate.outline import Outline, Spread
from shardlens.jobs.validate.program import AxisKind
from shardlens.jobs.validate.spreads import own_shard
from shardlens.patching.patches import Function, Patches
from shardlens.tensors.operators import Operator, tensors_in

_DROPOUTS = "dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout"


class FullDraws:
    """Draws a random DTensor once in full, and gives each rank its slice.

    On the CPU, ranks with one seed would draw equal shards, which hides a swap of shards. The
    script's generators are left alone, since a shard would advance them less than the whole.
    """

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    @staticmethod
    def applies(operator: Operator, args: Any, spread: Spread) -> bool:
        takes_only_a_shape = operator.written or "_like" in operator.name
        partial = any(axis.kind == AxisKind.PARTIAL for axis in spread.axes)
        return bool(takes_only_a_shape) and len(tensors_in(args)) == 1 and not partial

    def draw(
        self, operator: Operator, args: Any, kwargs: Any, spread: Spread, coordinate: list[int]
    ) -> torch.Tensor:
        """Carries out the local op for a DTensor with the given layout."""
        local = args[0]
        kind = f"{operator.name}{spread.shape}"
        self._counts[kind] += 1
        options = {
            key: value for key, value in kwargs.items() if key not in ("generator", "device")
        }
        with _keeping_the_generator():
            torch.default_generator.manual_seed(zlib.crc32(f"{kind}{self._counts[kind]}".encode()))
            blank = torch.empty(spread.shape, dtype=local.dtype, device="cpu")
            full = operator.function(blank, *args[1:], **options)
        target = local if operator.written else torch.empty_like(local, dtype=full.dtype)
        if target.numel():
            target.copy_(own_shard(full, spread, coordinate))
        return target


def draw_factories_in_full(patches: Patches) -> None:
    """These draw each shard as a plain tensor, where `FullDraws` would not see them."""

    def factory(fill: str) -> Function:
        def create(_: Function, /, *size: Any, requires_grad: bool = False, **options: Any) -> Any:
            return getattr(dtensor.empty(*size, **options), fill)().requires_grad_(requires_grad)

        return create

    patches.wrap(dtensor, "rand", factory("uniform_"), everywhere=True)
    patches.wrap(dtensor, "randn", factory("normal_"), everywhere=True)


def switch_dropout_off(patches: Patches, outline: Outline) -> None:
    """No reference could draw the masks that the ranks draw for their local tensors."""

    def dropout(original: Function, /, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("p", "training", "inplace"), args, strict=False), **kwargs)
        rate, training = given.get("p", 0.5), given.get("training", given.get("train", True))
        if not training or not 0 < rate < 1:
            return original(input, *args, **kwargs)
        outline.dropouts += 1
        return input if given.get("inplace") else input.clone()

    def attention(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4 and args[4]:
            args = (*args[:4], 0.0, *args[5:])
            outline.dropouts += 1
        elif kwargs.pop("dropout_p", 0):
            outline.dropouts += 1
        return original(*args, **kwargs)

    for name in _DROPOUTS.split():
        patches.wrap(functional, name, dropout)
    patches.wrap(torch, "dropout", dropout)
    patches.wrap(functional, "scaled_dot_product_attention", attention)


@contextlib.contextmanager
def _keeping_the_generator() -> Iterator[None]:
    state = torch.default_generator.get_state()
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
