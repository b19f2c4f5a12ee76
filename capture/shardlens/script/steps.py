"""Counts training steps, and leaves the script's loops once enough of them have run."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sized
from typing import Any

from torch.compiler import is_dynamo_compiling

from shardlens.patching.limit import SimulationLimit
from shardlens.patching.patches import Patches
from shardlens.script import instrument


class Steps:
    """A step ends when the optimizers have stepped after a backward pass or, with none, with it.

    A GAN's optimizers each follow a backward pass of their own. So the step stays open while one
    has not stepped, until the script repeats itself.
    """

    def __init__(self, wanted: int) -> None:
        self.wanted = wanted
        self.done = 0
        self.backward_passes = 0
        self.optimizers: set[int] = set()
        self.on_step: Callable[[], None] = lambda: None
        self.on_loop_end: Callable[[], None] = lambda: None
        self.dooms_next_step: Callable[[], bool] = lambda: False
        """Then one step more is run, so that the script fails where it really would."""
        self.has_other_gradients = False
        """Gradients were traced, or taken with `autograd.grad`."""
        self.inferences: list[int] = []
        """The root modules that were called without building a graph, in order."""
        self.is_over = False
        """The training loop has ended."""
        self._has_accumulated = False
        self._grouped = False
        self._is_extended = False
        self._open_callers: set[Hashable] = set()
        self._open_forwards: set[Hashable] = set()
        self._spent_callers: set[Hashable] = set()
        self._stepped: set[int] = set()

    def begin_forward(self, caller: Hashable) -> None:
        """Stops a loop that cannot be left, which shows as the same call stack training again."""
        if caller in self._open_forwards:
            self.settle()
        if caller in self._spent_callers:
            raise StepsDone
        self._open_forwards.add(caller)

    def begin_backward(self, caller: Hashable) -> None:
        """Does the same for a step that calls no module."""
        if self._grouped:
            return
        if caller in self._open_callers:
            self.settle()
        if caller in self._spent_callers:
            raise StepsDone
        self._open_callers.add(caller)
        self._has_accumulated = True

    def end_backward(self) -> None:
        self.backward_passes += 1
        if not self.optimizers and not self._grouped:
            self.end_step()

    @contextlib.contextmanager
    def one_backward_pass(self, caller: Hashable) -> Iterator[None]:
        """The backward passes of the block count as one."""
        self.begin_backward(caller)
        outer, self._grouped = self._grouped, True
        try:
            yield
        finally:
            self._grouped = outer
        self.end_backward()

    @contextlib.contextmanager
    def unseen_by_outer_loops(self) -> Iterator[None]:
        """A loop that starts the ranks is no training loop."""
        backward_passes, inferences = self.backward_passes, len(self.inferences)
        yield
        self.backward_passes = backward_passes
        del self.inferences[inferences:]

    def end_update(self, optimizer: int) -> None:
        if self.has_other_gradients and not self._has_accumulated:
            self.backward_passes += 1
        elif not self._open_callers:
            return
        is_repeated = optimizer in self._stepped
        self._stepped.add(optimizer)
        if is_repeated or self._stepped >= self.optimizers:
            self.end_step()

    def settle(self) -> None:
        """The optimizers that have not stepped yet will not do so in this step."""
        if self._stepped:
            self.end_step()

    def are_enough(self) -> bool:
        """Asked between two iterations of a training loop."""
        self.settle()
        return self.done >= self.wanted

    def end_step(self) -> None:
        self.done += 1
        if self.done == self.wanted and not self._is_extended and self.dooms_next_step():
            self.wanted, self._is_extended = self.wanted + 1, True
        if self.done >= self.wanted:
            self._spent_callers |= self._open_callers
            # Without an optimizer, any backward pass counts as a step.
            self._spent_callers |= self._open_forwards if self.optimizers else set()
        self._open_callers, self._open_forwards, self._stepped = set(), set(), set()
        self.on_step()


class StepsDone(SimulationLimit):
    """The script began one step more than was asked for."""

    def __init__(self) -> None:
        super().__init__(
            "the training loop is not in the project's code, so the run ended inside it and "
            "the lines after it were not reached",
            "pass the script an argument that limits its steps, and set `steps` to that number",
        )


class Loop:
    """One execution of a `for` or `while` statement."""

    def __init__(self, steps: Steps) -> None:
        self._steps = steps
        self._done = steps.done
        self._backward_passes = steps.backward_passes
        self._inferences = self._earlier_inferences = len(steps.inferences)
        self._inferred: set[int] = set()
        self.iterations = 0

    def has_ended_training(self) -> bool:
        """Without an optimizer, what follows a loop may still be the step's own update."""
        steps = self._steps
        evaluated = steps.is_over and len(steps.inferences) > self._earlier_inferences
        return bool(steps.optimizers) and (self._has_trained_enough() or evaluated)

    def should_leave(self) -> bool:
        """A training loop ends with the wanted steps, an evaluation loop once it repeats itself."""
        steps = self._steps
        if steps.backward_passes > self._backward_passes:
            return self._has_trained_enough()
        if len(steps.inferences) == self._inferences:
            return False
        called = set(steps.inferences[self._inferences :])
        self._inferences = len(steps.inferences)
        repeats = called <= self._inferred
        self._inferred |= called
        return repeats and self.iterations >= steps.wanted

    def _has_trained_enough(self) -> bool:
        steps = self._steps
        trained = steps.backward_passes > self._backward_passes
        return trained and steps.are_enough() and steps.done > self._done


def _length_of(iterable: Any, iterations: int) -> int:
    """How many items a loop has in all, after so many were taken; 0 if that is not known."""
    if type(iterable) is enumerate:
        iterable = iterable.__reduce__()[1][0]
    with contextlib.suppress(Exception):
        if isinstance(iterable, Sized):
            return len(iterable)
        return iterations + iterable.__length_hint__()
    return 0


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
            steps.on_loop_end()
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

    patches.set(builtins, instrument.ITERATE, iterate)
    patches.set(builtins, instrument.ENTER_LOOP, enter_loop)
    patches.set(builtins, instrument.GO_ON, go_on)
