"""Imports, before the worker forks, what every run would otherwise import for itself."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import os

import torch

# What torch itself imports only on first use. Not every version has all of them.
_LAZY_MODULES = (
    "torch._dynamo.backends.debugging",
    "torch._dynamo.repro.after_dynamo",
    "torch._functorch.aot_autograd",
    "torch._inductor.compiler_bisector",
    "torch._inductor.codecache",
    "torch.export._trace",
    "torch.fx.passes.shape_prop",
    "torch.nn.attention",
)


def import_ahead() -> None:
    # A thread pool does not survive a fork, and real tensors are too small to gain from one.
    torch.set_num_threads(1)
    # torch replaces the pool on its first use after a fork. Autograd's threads would race for that.
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    for name in _LAZY_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    # Defining a custom op has `inspect` index the files of all modules that it has not seen.
    inspect.getmodule(import_ahead.__code__)
