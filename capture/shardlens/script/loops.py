"""Leaves the script's loops once enough steps have run."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterable, Iterator, Sized
from typing import Any

from torch.compiler import is_dynamo_compiling

from shardlens.patching.patches import Patches
from shardlens.script import instrument
from shardlens.script.steps import Steps


def control_loops(
    patches: Patches,
    steps: Steps,
    on_leave: Callable[[int, int, int], None],
    on_trained: Callable[[], None],
) -> None:
    """Defines the builtins that loops call. `on_leave` gets site, iterations and length."""
    running: dict[int, Loop] = {}

    def end(loop: Loop) -> None:
        if loop.has_ended_training():
            steps.is_over = True
            steps.on_loop_end(loop.began)
            on_trained()

    def goes_on(site: int, loop: Loop, iterable: Any = None) -> bool:
        if loop.should_leave():
            on_leave(site, loop.iterations, _length_of(iterable, loop.iterations))
            end(loop)
            return False
        loop.iterations += 1
        return True

    def items(site: int, iterable: Any, iterator: Iterator[Any], length: int) -> Iterator[Any]:
        loop = Loop(steps)
        loop.iterations = 1
        for item in iterator:
            yield item
            del item
            if loop.iterations != length and not goes_on(site, loop, iterable):
                return
        end(loop)

    def iterate(site: int, iterable: Iterable[Any]) -> Iterable[Any]:
        if is_dynamo_compiling():
            return iterable
        # A loop that is about to end by itself is not cut short, and must not be reported so.
        length = len(iterable) if isinstance(iterable, range | tuple) else -1
        return items(site, iterable, iter(iterable), length)

    def enter_loop(site: int) -> None:
        if not is_dynamo_compiling():
            running[site] = Loop(steps)

    def go_on(site: int) -> bool:
        return is_dynamo_compiling() or goes_on(site, running[site])

    patches.set_own(builtins, instrument.ITERATE, iterate)
    patches.set_own(builtins, instrument.ENTER_LOOP, enter_loop)
    patches.set_own(builtins, instrument.GO_ON, go_on)


class Loop:
    """One execution of a `for` or `while` statement."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._done = steps.done
        self._backward_passes = steps.backward_passes
        self._inferences = self._earlier_inferences = len(steps.inferences)
        self._inferred: set[int] = set()
        self.iterations = 0
        self.began = None if steps.backward_passes else steps.count_ops()

    def has_ended_training(self) -> bool:
        """Without an optimizer, what follows a loop may still be the step's own update."""
        steps = self._steps
        evaluated = steps.is_over and len(steps.inferences) > self._earlier_inferences
        return bool(steps.optimizers) and (
            (self._has_trained() and steps.are_enough()) or evaluated
        )

    def should_leave(self) -> bool:
        """A training loop ends with the wanted steps, an evaluation loop once it repeats itself."""
        steps = self._steps
        if steps.backward_passes > self._backward_passes:
            return self._has_trained() and steps.should_stop(self.began)
        if len(steps.inferences) == self._inferences:
            return False
        called = set(steps.inferences[self._inferences :])
        self._inferences = len(steps.inferences)
        repeats = called <= self._inferred
        self._inferred |= called
        return repeats and self.iterations >= steps.wanted - steps.is_warmed_up

    def _has_trained(self) -> bool:
        steps = self._steps
        if steps.backward_passes == self._backward_passes:
            return False
        steps.settle()
        return steps.done > self._done


def _length_of(iterable: Any, iterations: int) -> int:
    """How many items a loop has in all, after so many were taken; 0 if that is not known."""
    if type(iterable) is enumerate:
        iterable = iterable.__reduce__()[1][0]
    with contextlib.suppress(Exception):
        if isinstance(iterable, Sized):
            return len(iterable)
        return iterations + iterable.__length_hint__()
    return 0
