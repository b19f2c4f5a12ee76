"""Finds the model and its real inputs in the running script."""

from __future__ import annotations

import builtins
import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.distributed import fsdp

from shardlens.jobs.export.failures import ExportFailure
from shardlens.jobs.export.functions import Entry
from shardlens.jobs.export.pytrees import tensors_within
from shardlens.jobs.export.subject import Subject, Surroundings, leaves_of
from shardlens.patching import events
from shardlens.patching.patches import Function
from shardlens.record.session import Session
from shardlens.record.training import is_idle_backward
from shardlens.script.instrument import ENTER_FUNCTION

_HOOKED_WRAPPERS = {
    fsdp.FSDPModule: "FSDP2",
    fsdp.FullyShardedDataParallel: "FSDP",
    nn.parallel.DistributedDataParallel: "DDP",
}
_NAME_A_MODEL = "set the target's `model` to a module's path or class, or to a function's name"


class Finder:
    """Notes the calls of modules and functions, and chooses one at the first backward pass.

    The choice is a module that holds all that the step trains, else such a function, else the
    largest module. `wanted` overrules it. The script ends when `on_found` raises.
    """

    def __init__(
        self, session: Session, wanted: str, on_found: Callable[[Subject | ExportFailure], None]
    ) -> None:
        self._recorder = session.recorder
        self._wanted = wanted
        self._on_found = on_found
        self._depth = 0
        self._paths: dict[int, str] = {}
        self._calls: dict[int, Subject] = {}
        self._latest_entries: dict[CodeType, Entry] = {}
        self._computing: dict[CodeType, Entry] = {}
        assert session.simulation.code.instrumenter
        session.simulation.code.instrumenter.report_entries = True

        def enter_function() -> None:
            if not is_dynamo_compiling() and self._depth == 0 and self._recorder.is_live():
                frame = sys._getframe(1)
                self._latest_entries[frame.f_code] = Entry(frame)

        def name_stage(original: Function, stage: Any, /, *args: Any, **kwargs: Any) -> None:
            original(stage, *args, **kwargs)
            self._paths[id(stage.submod)] = f"stage{stage.stage_index}"

        lasting = session.simulation.patches
        lasting.set_own(builtins, ENTER_FUNCTION, enter_function)
        lasting.wrap("torch.distributed.pipelining.stage:_PipelineStageBase.__init__", name_stage)
        events.module_call.subscribe(session.details, self._call_module)
        session.details.wrap_own(self._recorder.contexts, "computes", self._compute)
        events.backward.subscribe(session.details, self._begin_backward)
        session.details.wrap(
            "torch.distributed:destroy_process_group", self._destroy, everywhere=True
        )

    def choose(self, trained: list[torch.Tensor] | None) -> Subject | ExportFailure:
        """`trained` are the leaves that backward is about to reach; None without a backward."""
        running = {id(frame) for frame in _stack(sys._getframe())}
        ended = [entry for entry in self._computing.values() if id(entry.frame) not in running]
        plain = [subject for entry in ended if (subject := entry.as_subject())]
        modules = sorted(self._calls.values(), key=_weight, reverse=True)
        if self._wanted:
            candidates = modules + [subject for subject in plain if subject.name == self._wanted]
        else:
            candidates = modules + plain
        if not candidates:
            if self._wanted:
                message = f"the step calls no module or function named `{self._wanted}`"
                return ExportFailure(message, _NAME_A_MODEL)
            return ExportFailure(
                "the step calls no module, and no function that returns before its backward pass",
                "move the forward computation into a function or an `nn.Module`",
                self._recorder.stacks.current(sys._getframe()),
            )
        if self._wanted or trained is None:
            subject = candidates[0]
            subject.needs_backward &= subject.result is not None or trained is not None
        else:
            # Other stages of a pipeline, or a second model, have backward passes of their own.
            later = (leaf for module in modules for leaf in leaves_of(module.result))
            trained = list({id(leaf): leaf for leaf in (*trained, *later)}.values())
            subject = min(candidates, key=lambda candidate: _count_left_out(candidate, trained))
            if count := _count_left_out(subject, trained):
                subject.left_out = f"{count} parameter{'s' * (count > 1)}"
        return _refusal(subject) or subject

    def _call_module(
        self, original: Function, module: nn.Module, /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_dynamo_compiling() or not self._recorder.is_live():
            return original(module, *args, **kwargs)
        if self._depth == 0:
            self._note_functions()
            for path, member in module.named_modules() if self._wanted else ():
                self._paths.setdefault(id(member), path)
        subject = self._note_call(module, args, kwargs)
        self._depth += 1
        try:
            result = original(module, *args, **kwargs)
        finally:
            self._depth -= 1
        outputs = tensors_within(result) if subject or self._depth == 0 else []
        trains = any(tensor.requires_grad for tensor in outputs)
        if self._depth == 0 and outputs and not trains:
            self._recorder.simulation.steps.inferences.append(id(module))
        if subject:
            subject.result, subject.needs_backward = result, trains
            self._calls[id(module)] = subject
        return result

    def _note_call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Subject | None:
        """A module's first call counts, unless that was no training."""
        if self._wanted:
            names = {kind.__name__ for kind in type(module).__mro__} | {self._paths.get(id(module))}
            if self._wanted not in names:
                return None
        elif self._depth > 0:
            return None
        earlier = self._calls.get(id(module))
        if earlier and (earlier.needs_backward or not torch.is_grad_enabled()):
            return None
        frame = self._recorder.stacks.current(sys._getframe())
        subject = Subject(module, args, dict(kwargs), Surroundings.now(), frame)
        refusal = _refusal(subject)
        if refusal and torch.is_grad_enabled():
            self._on_found(refusal)
        return subject

    def _compute(self, original: Function, needs_gradient: bool) -> None:
        original(needs_gradient)
        if needs_gradient and self._depth == 0:
            self._note_functions()

    def _note_functions(self) -> None:
        """The functions on the stack compute something. The outermost come first."""
        for frame in reversed(_stack(sys._getframe())):
            entry = self._latest_entries.get(frame.f_code)
            if entry and entry.frame is frame and frame.f_code not in self._computing:
                entry.surroundings = Surroundings.now()
                entry.caller = self._recorder.stacks.current(frame.f_back)
                self._computing[frame.f_code] = entry

    def _begin_backward(self, original: Function, /, roots: Any, *args: Any, **kwargs: Any) -> Any:
        if self._depth == 0 and self._recorder.is_live() and not is_idle_backward(roots):
            self._on_found(self.choose(leaves_of(roots)))
        return original(roots, *args, **kwargs)

    def _destroy(self, original: Function, /, group: Any = None) -> None:
        """A script without a backward pass is exported while it still has its process groups."""
        if group is None:
            self._on_found(self.choose(None))
        original(group)


def _stack(frame: FrameType | None) -> list[FrameType]:
    frames = []
    while frame:
        frames.append(frame)
        frame = frame.f_back
    return frames


def _weight(subject: Subject) -> tuple[bool, int]:
    return subject.needs_backward, sum(p.numel() for p in subject.module.parameters())


def _count_left_out(subject: Subject, trained: list[torch.Tensor]) -> int:
    """Leaves that are no `nn.Parameter` count only where the step has no parameters at all."""
    inputs = tensors_within((subject.args, subject.kwargs))
    held = {id(tensor) for tensor in (*subject.module.parameters(), *inputs)}
    parameters = [leaf for leaf in trained if isinstance(leaf, nn.Parameter)]
    return sum(id(leaf) not in held for leaf in parameters or trained)


def _refusal(subject: Subject) -> ExportFailure | None:
    for module in subject.module.modules():
        for wrapper, name in _HOOKED_WRAPPERS.items():
            if isinstance(module, wrapper):
                return ExportFailure(
                    f"the model is wrapped by {name}, which communicates in hooks that neither "
                    "Dynamo's capture nor AOT export can trace",
                    f"the recorded graph shows {name}'s collectives; an export needs a run "
                    "without it, or with SimpleFSDP",
                    subject.frame,
                )
    return None
