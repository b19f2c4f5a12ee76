"""Turns Dynamo's graph breaks, skipped frames and recompilations into facts."""

from __future__ import annotations

import os
import re
import sys
import traceback
from dis import Positions
from types import CodeType
from typing import Any, NamedTuple

from torch._dynamo import exc
from torch._dynamo.variables import SkipFunctionVariable

from shardlens.guard.hooks import Hook
from shardlens.jobs.dynamo.explanations import explain
from shardlens.jobs.dynamo.regions import CompiledRegions
from shardlens.patching import resolution
from shardlens.patching.callers import WORKER_FOLDER
from shardlens.patching.dynamo_frames import function_name, resumes
from shardlens.patching.patches import Function
from shardlens.patching.table.jobs import DYNAMO_UNDER_A_MODE
from shardlens.record.session import Session
from shardlens.record.stacks import NONE

_PLACE = "__shardlens_place__"
_NOTHING_TO_COMPILE = re.compile("no content in function call|No ops traced|no tensor", re.I)
_RAISES = re.compile("Observed exception|when making fake tensor call|with fake tensors")
# Hooks that torch keeps out of the graph on purpose.
_INTENDED = re.compile(r"FSDPState|_fsdp_state|fsdp_hook|_fully_shard|DistributedDataParallel")
_DDP = re.compile(r"DistributedDataParallel|nn/parallel/distributed\.py")


class Place(NamedTuple):
    """Where Dynamo stood when it gave up."""

    stack: list[tuple[CodeType, Positions | None]]  # What it was inlining, outermost first.
    in_subgraph: bool  # Inside a higher-order op, such as a checkpoint.


class Breaks:
    def __init__(self, session: Session, regions: CompiledRegions) -> None:
        self._session = session
        self._regions = regions
        self._translators: list[Any] = []
        self._reported: set[tuple[Any, ...]] = set()
        resolution.require(DYNAMO_UNDER_A_MODE)
        patches = session.simulation.patches
        translator = "torch._dynamo.symbolic_convert:InstructionTranslatorBase"
        frames = "torch._dynamo.convert_frame"
        patches.wrap(f"{translator}.run", self._translate)
        patches.wrap(f"{translator}.log_graph_break", self._log)
        patches.wrap("torch._dynamo.exc:TorchDynamoException.__init__", self._remember_place)
        patches.wrap(
            "torch._dynamo.variables:UserDefinedObjectVariable.call_function", _call_object
        )
        patches.wrap(f"{frames}:compile_frame", self._compile_frame)
        patches.wrap(f"{frames}:DynamoOutput.build_guards", self._build_guards)
        patches.wrap(f"{frames}:get_and_maybe_log_recompilation_reasons", self._recompile)

    def _translate(self, original: Function, translator: Any, /, *args: Any) -> Any:
        self._translators.append(translator)
        try:
            return original(translator, *args)
        finally:
            self._translators.pop()

    def _place(self) -> Place:
        stack = [(t.f_code, t.current_instruction.positions) for t in self._translators]
        return Place(stack, bool(stack) and len(self._translators[-1].output.tracers) > 1)

    def _remember_place(self, original: Function, error: BaseException, /, *args: Any) -> None:
        original(error, *args)
        setattr(error, _PLACE, self._place())

    def _log(self, original: Function, /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        error = kwargs.get("exc") or sys.exception()
        if getattr(error, _PLACE, None):
            self._report_break(_first_cause(error))
        else:
            reason = kwargs.get("reason") or next(a for a in args if isinstance(a, str))
            self._write_break(self._place(), reason)

    def _compile_frame(
        self, original: Function, code: CodeType, /, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return original(code, *args, **kwargs)
        except Exception as error:
            cause = _first_cause(error)
            if isinstance(cause, exc.Unsupported | exc.UserError):
                self._report_break(cause)
            if not _NOTHING_TO_COMPILE.search(str(error)):
                self._report_skip(code, explain(str(error))["title"])
            raise

    def _build_guards(
        self, original: Function, output: Any, code: CodeType, /, *args: Any, **kwargs: Any
    ) -> Any:
        try:
            return original(output, code, *args, **kwargs)
        except Exception as error:
            self._report_skip(code, explain(str(error))["title"])
            raise

    def _report_break(self, error: BaseException) -> None:
        place = getattr(error, _PLACE)
        title = self._write_break(place, str(error))
        if place.in_subgraph and (users := [c for c, _ in place.stack if self._path_of(c)]):
            self._report_skip(users[-1], f"{title}, inside a region that is traced as a whole")

    def _write_break(self, place: Place, message: str) -> str:
        fields = explain(message)
        if place.stack and _is_own(place.stack[-1][0], message):
            return fields["title"]
        files = " ".join(code.co_filename for code, _ in place.stack)
        frame = self._frame(place)
        innermost = self._session.recorder.stacks.range_of(frame)
        intended = bool(_INTENDED.search(message + files))
        codes = [code for code, _ in place.stack]
        kind = {"intended": intended, "in_ddp": bool(_DDP.search(message + files))}
        self._write("graph_break", frame, (innermost, fields["id"]), codes, **kind, **fields)
        return fields["title"]

    def _report_skip(self, code: CodeType, reason: str) -> None:
        stacks = self._session.recorder.stacks
        path = self._path_of(code)
        if not path:
            return
        place = stacks.line(path, code.co_firstlineno) if resumes(code) else stacks.definition(code)
        name = function_name(code)
        frame = stacks.frame(place, name)
        self._write("frame_skipped", frame, place, [code], function=name, reason=reason)

    def _recompile(
        self, original: Function, entry: Any, frame: Any, /, *args: Any, **kw: Any
    ) -> Any:
        reasons = original(entry, frame, *args, **kw)
        code, steps = frame.f_code, self._session.simulation.steps
        # Within the first step, one function is compiled for each kind of layer that calls it.
        if reasons and 0 < steps.done < steps.wanted and self._path_of(code):
            stacks = self._session.recorder.stacks
            place = stacks.definition(code)
            guards = [re.sub(r"^[\d/]+: |\s+# .*", "", r, flags=re.S) for r in reasons]
            name = function_name(code)
            at = stacks.frame(place, name)
            self._write("recompile", at, place, [code], function=name, guards=guards)
        return reasons

    def _write(self, kind: str, frame: int, key: Any, codes: list[CodeType], **fields: Any) -> None:
        callers = [running.f_code for running, _ in traceback.walk_stack(sys._getframe())]
        region = self._regions.classify(codes + callers)
        identity = (kind, key, region["compiled"])
        if frame != NONE and identity not in self._reported:
            self._reported.add(identity)
            raises = bool(_RAISES.search(fields.get("title") or fields.get("reason", "")))
            self._session.writer.fact(kind, frame=frame, raises=raises, **region, **fields)

    def _frame(self, place: Place) -> int:
        """The user's stack, continued into what is being inlined."""
        stacks = self._session.recorder.stacks
        frame = stacks.current(sys._getframe())
        for code, positions in place.stack:
            frame = stacks.at(code, positions or Positions(), frame)
        return frame

    def _path_of(self, code: CodeType) -> str | None:
        return self._session.simulation.code.path_of(code.co_filename)


def _call_object(original: Function, variable: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo breaks at a function of `os`. Inside the guard's hook it would give another reason."""
    if isinstance(variable.value, Hook):
        return SkipFunctionVariable(variable.value.original).call_function(*args, **kwargs)
    return original(variable, *args, **kwargs)


def _is_own(code: CodeType, message: str) -> bool:
    """A break in shardlens's code is the script's only where that passes a call on to torch."""
    recording = os.path.join(WORKER_FOLDER, "record", "")
    file = code.co_filename
    return file.startswith(recording) or (file.startswith(WORKER_FOLDER) and "_getframe" in message)


def _first_cause(error: Any) -> Any:
    """A break in a loop or a `with` block is raised again as another kind of break."""
    while True:
        earlier = error.__cause__ or error.__context__
        if not isinstance(earlier, exc.Unsupported) or not hasattr(earlier, _PLACE):
            return error
        error = earlier
