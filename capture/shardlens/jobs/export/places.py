"""Knows, while a model is traced, which of the user's code, module and region a node comes from."""

from __future__ import annotations

import bisect
import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator
from traceback import FrameSummary
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.compiler import is_dynamo_compiling

from shardlens.jobs.export.subject import Subject
from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder
from shardlens.record.stacks import NONE

_CAPTURED_AT = "shardlens_captured_at"
"""The key in a Dynamo node's `meta` of its frame and module."""

_sequence_number = torch._C._autograd._get_sequence_nr

Region = tuple[str, str]
"""A name and a kind."""


class Place(NamedTuple):
    frame: int = NONE
    module: int = NONE
    regions: tuple[Region, ...] = ()
    backward: bool = False
    recompute: bool = False


class Places:
    """FX keeps stack traces as text without columns, and on one path not at all."""

    def __init__(self, recorder: Recorder, subject: Subject) -> None:
        self._stacks = recorder.stacks
        self._modules = recorder.modules
        self._code = recorder.simulation.code
        self._subject = subject
        self._members = {id(module) for module in subject.module.modules()}
        self.call_site = subject.frame
        self._bottom: FrameType | None = None
        self._module = NONE
        self._blocks: list[Region | None] = []
        self._regions: tuple[Region, ...] = ()
        self._sequence_numbers: list[int] = []
        self._origins: list[Place] = []
        self._latest = Place()

    @contextlib.contextmanager
    def following_dynamo(self) -> Iterator[None]:
        def create(original: Function, tracer: Any, /, *args: Any, **kwargs: Any) -> Any:
            proxy = original(tracer, *args, **kwargs)
            proxy.node.meta[_CAPTURED_AT] = self._of_translator(tracer.output_graph.current_tx)
            return proxy

        with Patches() as patches:
            patches.wrap("torch._dynamo.output_graph:SubgraphTracer.create_proxy", create)
            # Strict export traces Dynamo's graph once more.
            patches.replace("torch.fx.proxy:_COPY_META_FIELDS", lambda kept: [*kept, _CAPTURED_AT])
            yield

    def follow_tracing(self, patches: Patches, bottom: FrameType) -> None:
        """Starts again, for a trace whose code runs above the frame `bottom`."""
        self._bottom = bottom
        self._blocks, self._sequence_numbers, self._origins = [], [], []

        def call(original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or id(module) not in self._members:
                return original(module, *args, **kwargs)
            outer, self._module = self._module, self._modules.id(module)
            try:
                return original(module, *args, **kwargs)
            finally:
                self._module = outer

        events.module_call.subscribe(patches, call)

    def enter_block(self, name: str) -> None:
        is_torchs = name.endswith("(dynamo_timed)")
        self._blocks.append(None if is_torchs else (name, "record_function"))

    def leave_block(self) -> None:
        del self._blocks[-1:]

    def current(self) -> Place:
        """Where the tracing stands. Backward code has the place of what it differentiates."""
        frame, module = fx.traceback.get_current_meta().get(_CAPTURED_AT, (NONE, NONE))
        if frame == NONE:
            frame, module = self._of_python_stack(), self._module
        if torch._C._current_graph_task_id() == -1:
            place = Place(frame, module, self._active_regions())
            if (number := _sequence_number()) > (self._sequence_numbers or [-1])[-1]:
                self._sequence_numbers.append(number)
                self._origins.append(place)
        else:
            place = self._origin_of_node()._replace(backward=True, recompute=False)
            if self._module != NONE or (frame != self.call_site and torch.is_grad_enabled()):
                regions = self._active_regions() or place.regions
                place = Place(frame, module, regions, backward=True, recompute=True)
            elif frame != self.call_site:
                place = place._replace(frame=frame)
        self._latest = place
        return place

    def of_summaries(self, summaries: Iterable[FrameSummary]) -> int:
        """The user's part of a traceback, on top of the call of the model."""
        frame = self.call_site
        for summary in summaries:
            path = self._code.path_of(summary.filename)
            if path and summary.lineno:
                line, last = summary.lineno, summary.end_lineno
                if last and summary.colno is not None and summary.end_colno is not None:
                    place = self._stacks.range(path, line, summary.colno, last, summary.end_colno)
                else:
                    place = self._stacks.line(path, line)
                frame = self._stacks.frame(place, summary.name, frame)
        return frame

    def _origin_of_node(self) -> Place:
        node = torch._C._current_autograd_node()
        number = node._sequence_nr() if node else sys.maxsize
        index = bisect.bisect_right(self._sequence_numbers, number)
        return self._origins[index] if index < len(self._origins) else self._latest

    def _active_regions(self) -> tuple[Region, ...]:
        """Annotations are one flat dictionary: their nesting shows in the order that they begin."""
        tags = self._subject.surroundings.annotations | fx.traceback.get_current_meta().get(
            "custom", {}
        )
        active = [(f"{key}={value}", "annotate") for key, value in tags.items()]
        active += filter(None, self._blocks)
        lasting = [region for region in self._regions if region in active]
        self._regions = (*lasting, *(region for region in active if region not in lasting))
        return self._regions

    def _of_python_stack(self) -> int:
        found = []
        frame: FrameType | None = sys._getframe()
        while frame and frame is not self._bottom:
            if self._code.path_of(frame.f_code.co_filename):
                found.append(frame)
            frame = frame.f_back
        stack = self.call_site
        for frame in reversed(found):
            stack = self._stacks.at(frame.f_code, _positions(frame), stack)
        return stack

    def _of_translator(self, translator: Any) -> tuple[int, int]:
        chain = []
        while translator:
            chain.append(translator)
            translator = translator.parent
        frame, module = self.call_site, self._subject.module
        for link in reversed(chain):
            if positions := link.current_instruction.positions:
                frame = self._stacks.at(link.f_code, positions, frame)
            # Asking a lazy variable for its value would make Dynamo guard on it.
            variable = link.symbolic_locals.get(_name_of_self(link.f_code))
            is_lazy = variable is not None and not variable.is_realized()
            owner = variable.peek_value() if is_lazy else getattr(variable, "value", None)
            module = owner if id(owner) in self._members else module
        return frame, self._modules.id(module)


def _name_of_self(code: CodeType) -> str:
    return code.co_varnames[0] if code.co_name == "forward" and code.co_argcount else "self"


def _positions(frame: FrameType) -> tuple[int | None, ...]:
    return next(itertools.islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
