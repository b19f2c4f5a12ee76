"""Counts training steps."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator

from shardlens.patching.limit import SimulationLimit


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
        self.on_loop_end: Callable[[int | None], None] = lambda _: None
        """Gets what `count_ops` said when the loop was entered, if it holds all the steps."""
        self.count_ops: Callable[[], int] = lambda: 0
        self.needs_warm_up: Callable[[int | None], bool] = lambda _: False
        """Asked once, where a single wanted step has ended. If so, a second one is run."""
        self.first_may_differ = False
        """There is a sign that later iterations communicate otherwise than the first."""
        self.is_warmed_up = False
        self.updates = 0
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
        self._has_asked = False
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
        self.updates += 1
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

    def is_inside_first(self) -> bool:
        """There is an optimizer, and a forward pass that it has not followed."""
        return bool(self.optimizers and self._open_forwards and not self.done and not self._stepped)

    def are_enough(self) -> bool:
        """For a loop that has ended, with no warm-up counted."""
        self.settle()
        return self.done >= self.wanted - self.is_warmed_up

    def should_stop(self, began: int | None = None) -> bool:
        """Asked between two iterations of a training loop."""
        self.settle()
        if self.done == self.wanted == 1 and not self._has_asked:
            self._has_asked = True
            if self.needs_warm_up(began):
                self.wanted, self.is_warmed_up, self._is_extended = 2, True, True
                self._spent_callers.clear()
        return self.done >= self.wanted

    def should_trainer_stop(self) -> bool:
        """Asked after each iteration of a library's training loop."""
        if enough := self.should_stop():
            self.on_loop_end(None)
        return enough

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
            "the training loop cannot be left, so the run ended inside it and "
            "the lines after it were not reached",
            "pass the script an argument that limits its steps, and set `steps` to that number",
        )
