"""What happens in a training step. Each event is hooked once, and only while it has subscribers.

Collectives and other ops are the events of the one dispatch mode (`record/recorder.py`), and loop
iterations those of the instrumented code (`script/loops.py`).
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from shardlens.patching.patches import Function, Patches


class Event:
    """A call that subscribers stand around: each gets `proceed`, then the call's arguments.

    The latest subscriber is the outermost.
    """

    def __init__(self, hook: Callable[[Patches, Callable[[Function], Function]], None]) -> None:
        """`hook` gets a function that puts the subscribers around the original."""
        self._hook = hook
        self._patches = Patches()
        self._subscribers: list[Function] = []

    def subscribe(self, lifetime: Patches, subscriber: Function) -> None:
        """Until `lifetime` is undone."""
        self._change([*self._subscribers, subscriber])
        lifetime.on_undo(
            lambda: self._change([s for s in self._subscribers if s is not subscriber])
        )

    @contextlib.contextmanager
    def unhooked(self) -> Iterator[None]:
        """For Dynamo, which knows torch's functions by identity."""
        subscribers = self._subscribers
        self._change([])
        try:
            yield
        finally:
            self._change(subscribers)

    def _change(self, subscribers: list[Function]) -> None:
        self._subscribers = subscribers
        self._patches.undo()
        if subscribers:
            self._hook(self._patches, lambda call: functools.reduce(_around, subscribers, call))


def _around(proceed: Function, subscriber: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        return subscriber(proceed, *args, **kwargs)

    return call


def _hook_module_call(patches: Patches, surround: Callable[[Function], Function]) -> None:
    """torch's global hooks would end before a module's own hooks, which communicate."""
    patches.replace("torch.nn:Module._call_impl", surround)


def _hook_backward(patches: Patches, surround: Callable[[Function], Function]) -> None:
    """Every backward pass starts at the engine, also one that goes around `torch.autograd`."""

    def substitute(engine: Any) -> Any:
        run = surround(engine.run_backward)

        class Engine(type(engine)):  # type: ignore[misc]
            def run_backward(self, *args: Any, **kwargs: Any) -> Any:
                given = dict(zip(_BACKWARD_PARAMETERS, args, strict=False), **kwargs)
                return run(given.pop("tensors"), given.pop("grad_tensors"), **given)

        return Engine()

    patches.replace("torch.autograd:Variable._execution_engine", substitute)


_BACKWARD_PARAMETERS = (
    *("tensors", "grad_tensors", "keep_graph", "create_graph"),
    *("inputs", "allow_unreachable", "accumulate_grad"),
)

module_call = Event(_hook_module_call)
"""`(proceed, module, *args, **kwargs)`."""
backward = Event(_hook_backward)
"""`(proceed, roots, tangents, **options)`. The option `accumulate_grad` is false for `grad`."""


def on_optimizer_step(
    lifetime: Patches, before: Function | None = None, after: Function | None = None
) -> None:
    """torch's own hooks: both get `(optimizer, args, kwargs)`, and `before` may return new ones."""
    if before:
        lifetime.on_undo(register_optimizer_step_pre_hook(before).remove)
    if after:
        lifetime.on_undo(register_optimizer_step_post_hook(after).remove)
