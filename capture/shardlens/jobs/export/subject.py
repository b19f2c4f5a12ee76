"""What is exported: one call of a module, with its inputs and the settings that it ran under."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.fx import traceback
from torch.nn import attention

from shardlens.jobs.export.pytrees import tensors_within
from shardlens.record.training import _accumulators


@dataclass(frozen=True)
class Surroundings:
    """The context managers around a call, which have ended by the time that it is exported."""

    gradients: bool
    autocast: torch.dtype | None
    attention_backends: list[Any]
    implicit_replication: bool
    annotations: dict[Any, Any]

    @staticmethod
    def now() -> Surroundings:
        return Surroundings(
            torch.is_grad_enabled(),
            torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None,
            attention._cur_sdpa_kernel_backends(),
            DTensor._op_dispatcher._allow_implicit_replication,
            dict(traceback.get_current_meta().get("custom", {})),
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        dispatcher = DTensor._op_dispatcher
        outer = dispatcher._allow_implicit_replication
        dispatcher._allow_implicit_replication = self.implicit_replication
        try:
            with (
                torch.set_grad_enabled(self.gradients),
                torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
                attention.sdpa_kernel(self.attention_backends),
            ):
                yield
        finally:
            dispatcher._allow_implicit_replication = outer


@dataclass
class Subject:
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)
    surroundings: Surroundings = field(default_factory=Surroundings.now)
    frame: int = -1
    """The user's stack at the call."""
    result: Any = None
    """What the eager call returned, if that is known."""
    needs_backward: bool = True
    left_out: str = ""
    """What else the step trains, such as "2 parameters"; empty if nothing."""

    @property
    def name(self) -> str:
        return type(self.module).__name__

    def argument_names(self) -> list[str]:
        """Of `args`, and then of `kwargs`."""
        names = getattr(self.module, "input_names", None) or [
            name
            for name, parameter in inspect.signature(self.module.forward).parameters.items()
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
        numbered = [f"args[{index}]" for index in range(len(self.args) - len(names))]
        return [*names[: len(self.args)], *numbered, *self.kwargs]


def leaves_of(result: Any) -> list[torch.Tensor]:
    """The tensors that a backward pass from those within `result` would give a gradient."""
    return [node.variable for node in _accumulators(tensors_within(result))]
