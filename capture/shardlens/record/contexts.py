"""Knows where the run stands: its phase, module and region, and what backward differentiates."""

from __future__ import annotations

import bisect
import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch

from shardlens.cuda.devices import Devices
from shardlens.record.stacks import NONE, Stacks
from shardlens.record.writer import Writer
from shardlens.script.steps import Steps

_sequence_number = torch._C._autograd._get_sequence_nr
_new_tuple = tuple.__new__  # Twice as fast as a named tuple's own constructor.


class Place(NamedTuple):
    """The part of a context that a backward op takes over from a forward op."""

    frame: int = NONE
    module: int = NONE
    region: int = NONE
    op: int = NONE
    stream: int = 0


class Contexts:
    """Outside modules, backward passes and optimizers, the phase is that of the last sign.

    A script starts in `setup`. It is in `forward` from its first computation on DTensors or on
    tensors that need a gradient, and in `optimizer` from the end of a backward pass to the next
    such one. What creates, distributes or initialises tensors is `setup` at any time, and so is
    what follows the training loop, such as saving, until a model runs again.
    """

    def __init__(self, writer: Writer, stacks: Stacks, steps: Steps, devices: Devices) -> None:
        self._writer = writer
        self._stacks = stacks
        self._steps = steps
        self._devices = devices
        self._forward_stream = 0
        self.module = NONE
        self.region = NONE
        self.agent = ""
        self.pinned: Place | None = None
        """Where backward work belongs that no autograd node explains, such as FSDP's."""
        self.training = False
        """A module has run or a backward pass has begun."""
        self.forced: str | None = None
        self.backward_frame: FrameType | None = None
        """The frame that started the running backward pass."""
        self.traced: Callable[[FrameType], tuple[int, bool]] | None = None
        """While an FX graph runs: the frame of its current node, and whether that is backward."""
        self.place = Place()
        """Of the context that was asked for last."""
        self._ambient = "setup"
        self._has_trained = False
        self._sequence_numbers = [_sequence_number()]
        self._origins = [Place()]

    def current(self, creates: bool = False, frame: FrameType | None = None) -> int:
        """The context of an op that starts now, or of the code that `frame` is running."""
        frame = frame or sys._getframe(1)
        stack = self._stacks.current(frame, self.backward_frame)
        context, self.place = self._find(stack, frame, creates)
        return context

    def of_caller(self, frame: FrameType) -> int:
        """The context in which a running frame was called."""
        return self._find(self._stacks.below(frame, self.backward_frame), frame.f_back, False)[0]

    def is_recomputing(self) -> bool:
        """Backward code runs with gradients off, so this is checkpointed forward code."""
        return self.backward_frame is not None and (self.module != NONE or torch.is_grad_enabled())

    def computes(self, needs_gradient: bool) -> None:
        """A sign of a forward pass."""
        is_first = self._ambient == "setup" and not self._has_trained
        if self.forced is None and (needs_gradient or is_first):
            self._ambient = "forward"

    def has_computed(self) -> bool:
        return self.training or self._ambient != "setup"

    def end_backward(self) -> None:
        self._ambient = "optimizer"

    def end_training(self) -> None:
        """The training loop has ended, or a loop after it that evaluates."""
        if self.module == NONE and self.backward_frame is None:
            self._ambient, self._has_trained = "setup", True

    def claim_nodes(self, op: int, place: Place) -> None:
        """Makes `op` the origin of the autograd nodes that were created since the last claim."""
        number = _sequence_number()
        if number > self._sequence_numbers[-1]:
            self._sequence_numbers.append(number)
            frame, module, region, _, stream = place
            self._origins.append(_new_tuple(Place, (frame, module, region, op, stream)))

    @contextlib.contextmanager
    def phase(self, phase: str) -> Iterator[None]:
        """The outermost forced phase wins, and a module's forward is never set-up."""
        outer = self.forced
        if outer is None and self.module == NONE:
            self.forced = phase
            if phase == "setup" and not self.training:
                self._ambient = "setup"
        try:
            yield
        finally:
            self.forced = outer

    @contextlib.contextmanager
    def scope(self, **fields: object) -> Iterator[None]:
        """Sets attributes for the length of a block."""
        outer = {name: getattr(self, name) for name in fields}
        vars(self).update(fields)
        try:
            yield
        finally:
            vars(self).update(outer)

    def _find(self, stack: int, frame: Any, creates: bool) -> tuple[int, Place]:
        """`stack` is the user's from `frame` on; in a backward pass, the part inside that."""
        recompute = False
        stream = self._devices.stream
        if self.backward_frame is None:
            self._forward_stream = stream
            phase = self.forced or ("setup" if creates and not self.training else self._ambient)
            if self.traced:
                traced_at, is_backward = self.traced(frame)
                phase = "backward" if is_backward and phase != "setup" else phase
                stack = stack if traced_at == NONE else traced_at
            module, region = self.module, self.region
            place = _new_tuple(Place, (stack, module, region, NONE, stream))
        else:
            recompute = self.is_recomputing()
            stack, module, region, _, of_forward = place = self._backward_place(stack, recompute)
            phase = "setup" if self.forced == "setup" else "backward"
            # A node runs on the stream of its forward op, unless a hook chooses another.
            stream = of_forward if stream == self._forward_stream else stream
        context = self._writer.intern(
            "context", stack, module, region, phase, self._steps.done, self.agent, recompute, stream
        )
        return context, place

    def _backward_place(self, own: int, recompute: bool) -> Place:
        origin = self.pinned or self._origin_of_node()
        if own == NONE and self.module == NONE:
            return origin
        return Place(
            origin.frame if own == NONE else own,
            origin.module if self.module == NONE else self.module,
            origin.region if self.region == NONE else self.region,
            NONE if recompute else origin.op,
            origin.stream,
        )

    def _origin_of_node(self) -> Place:
        node = torch._C._current_autograd_node()
        if node is None:
            return Place(self._stacks.current(self.backward_frame), stream=self._forward_stream)
        index = bisect.bisect_right(self._sequence_numbers, node._sequence_nr())
        # A node that accumulates a gradient has no number: it goes with the work before it.
        return self._origins[index] if index < len(self._origins) else self.place
