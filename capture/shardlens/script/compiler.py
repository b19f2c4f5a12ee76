"""Takes over the script's calls of `torch.compile`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from shardlens.patching.callers import called_by_torch
from shardlens.patching.patches import Function, Patches

Compile = Callable[[Any, dict[str, Any]], Any]
"""Gets the function or module and the keyword arguments, and returns what the script gets."""


def redirect_compile(patches: Patches, compile: Compile) -> None:
    """Where torch itself names a backend it needs Dynamo, as FlexAttention and `cond` do."""

    def call(original: Function, /, model: Any = None, **options: Any) -> Any:
        if "backend" in options and called_by_torch():
            return original(model, **options)
        if options.get("disable"):
            return original(model, disable=True)
        return (
            functools.partial(torch.compile, **options)
            if model is None
            else compile(model, options)
        )

    def compile_in_place(module: torch.nn.Module, **options: Any) -> None:
        module._compiled_call_impl = compile(module._call_impl, options)

    patches.wrap("torch:compile", call)
    patches.set("torch.nn:Module.compile", compile_in_place)


def stay_eager(patches: Patches, mark: Callable[[Function], Function]) -> None:
    """Compiled code loses its source positions. A module still gets its `_orig_mod` wrapper.

    `mark` wraps what would have been compiled.
    """

    def compile(model: Any, _: dict[str, Any]) -> Any:
        be_as_lenient()
        if not isinstance(model, torch.nn.Module):
            return model if isinstance(model, type) else mark(model)
        wrapper = torch._dynamo.disable(model)
        wrapper.forward = mark(wrapper.forward)
        return wrapper

    @functools.cache
    def be_as_lenient() -> None:
        patches.wrap("torch.autograd.function:BackwardCFunction.apply", _pad_gradients)

    redirect_compile(patches, compile)


def run_regions_eagerly(patches: Patches) -> None:
    """A script that traces its own step gets to run the graph as it is."""
    patches.wrap(
        "torch.fx.passes.regional_inductor:regional_inductor", lambda _, graph, *inputs: graph
    )


def _pad_gradients(original: Function, context: Any, /, *args: Any) -> Any:
    """Dynamo lets a `backward` leave out the last inputs, if they need no gradient."""
    result = original(context, *args)
    gradients = result if isinstance(result, tuple) else (result,)
    missing = context.needs_input_grad[len(gradients) :]
    return (*gradients, *[None] * len(missing)) if missing and not any(missing) else result
