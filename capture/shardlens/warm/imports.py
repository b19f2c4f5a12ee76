"""Imports and initialises, before the worker forks, what every run would otherwise pay for."""

from __future__ import annotations

import gc
import importlib

_MODULES = (
    "torch",
    "torch._dynamo",
    "torch.distributed.fsdp",
    "torch.distributed.tensor.parallel",
    "torch.optim",
    "torch.utils._device",
    "torch.utils.data",
)


def import_ahead() -> None:
    for name in _MODULES:
        importlib.import_module(name)
    import torch

    # A thread pool does not survive a fork, and real tensors are too small to gain from one.
    torch.set_num_threads(1)
    # The collector would touch every object, and so copy every page into every child.
    gc.freeze()
