"""Makes a sharded run draw the numbers that an unsharded one draws."""

from __future__ import annotations

import contextlib
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.distributed import tensor as dtensor
from torch.distributed.tensor import DTensor

from shardlens.jobs.validate.recording.shards import own_shard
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
    def applies(operator: Operator, args: Any, whole: DTensor) -> bool:
        takes_only_a_shape = operator.written or operator.ignores_operands
        partial = any(placement.is_partial() for placement in whole.placements)
        return bool(takes_only_a_shape) and len(tensors_in(args)) == 1 and not partial

    def draw(self, operator: Operator, args: Any, kwargs: Any, whole: DTensor) -> torch.Tensor:
        """Carries out the local op for a DTensor."""
        local = args[0]
        kind = f"{operator.name}{tuple(whole.shape)}"
        self._counts[kind] += 1
        options = {
            key: value for key, value in kwargs.items() if key not in ("generator", "device")
        }
        with _keeping_the_generator():
            torch.default_generator.manual_seed(zlib.crc32(f"{kind}{self._counts[kind]}".encode()))
            blank = torch.empty(whole.shape, dtype=local.dtype, device="cpu")
            full = operator.function(blank, *args[1:], **options)
        target = local if operator.written else torch.empty_like(local, dtype=full.dtype)
        if target.numel():
            target.copy_(own_shard(full, whole))
        return target


def draw_factories_in_full(patches: Patches) -> None:
    """These draw each shard as a plain tensor, where `FullDraws` would not see them."""

    def factory(fill: str) -> Function:
        def create(_: Function, /, *size: Any, requires_grad: bool = False, **options: Any) -> Any:
            return getattr(dtensor.empty(*size, **options), fill)().requires_grad_(requires_grad)

        return create

    patches.wrap("torch.distributed.tensor:rand", factory("uniform_"), everywhere=True)
    patches.wrap("torch.distributed.tensor:randn", factory("normal_"), everywhere=True)


def switch_dropout_off(patches: Patches, on_dropout: Callable[[], None]) -> None:
    """No reference could draw the masks that the ranks draw for their local tensors."""

    def dropout(original: Function, /, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("p", "training", "inplace"), args, strict=False), **kwargs)
        rate, training = given.get("p", 0.5), given.get("training", given.get("train", True))
        if not training or not 0 < rate < 1:
            return original(input, *args, **kwargs)
        on_dropout()
        return input if given.get("inplace") else input.clone()

    def attention(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if len(args) > 4 and args[4]:
            args = (*args[:4], 0.0, *args[5:])
            on_dropout()
        elif kwargs.pop("dropout_p", 0):
            on_dropout()
        return original(*args, **kwargs)

    for name in _DROPOUTS.split():
        patches.wrap(f"torch.nn.functional:{name}", dropout)
    patches.wrap("torch:dropout", dropout)
    patches.wrap("torch.nn.functional:scaled_dot_product_attention", attention)


@contextlib.contextmanager
def _keeping_the_generator() -> Iterator[None]:
    state = torch.default_generator.get_state()
    try:
        yield
    finally:
        torch.default_generator.set_state(state)
