"""Turns Python's stack into frames of the user's code."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable
from types import CodeType, FrameType

from shardlens.patching.dynamo_frames import function_name, resumes
from shardlens.record.writer import Writer
from shardlens.script.user_code import UserCode

NONE = -1

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR


class Stacks:
    def __init__(self, writer: Writer, code: UserCode) -> None:
        self._writer = writer
        self._code = code
        self.outermost: FrameType | None = None
        """It and its callers are the worker's, and need not be looked at for each op."""
        self._files: dict[str, int] = {}
        self._ranges: dict[int, int] = {}
        self._callers: dict[int, int] = {}
        self._is_user: dict[str, bool] = {}
        # Hashing a code object walks its constants, so they are keyed by identity and kept alive.
        self._frames: dict[tuple[int, int, int], int] = {}
        self._alive: list[CodeType] = []

    def file(self, path: str) -> int:
        if path not in self._files:
            text = self._code.text_of(path)
            self._files[path] = self._writer.define("file", {"path": path, "text": text})
        return self._files[path]

    def range(self, path: str, line: int, column: int, end_line: int, end_column: int) -> int:
        return self._writer.intern("range", self.file(path), line, column, end_line, end_column)

    def frame(self, range: int, function: str, caller: int = NONE) -> int:
        frame = self._writer.intern("frame", range, function, caller)
        self._ranges[frame] = range
        self._callers[frame] = caller
        return frame

    def current(self, frame: FrameType | None, stop: FrameType | None = None) -> int:
        """The user's stack from `frame` outwards, up to `stop`; NONE if the user has no part."""
        is_user, stop = self._is_user, stop or self.outermost
        found, caller, bound = [], NONE, id(stop)
        while frame is not stop and frame is not None:
            code = frame.f_code
            user = is_user.get(code.co_filename)
            if user is None:
                user = is_user[code.co_filename] = bool(self._code.path_of(code.co_filename))
            if user:
                found.append(frame)
                known = frame.f_trace
                if type(known) is _Callers and known.bound == bound:
                    caller = known.stack
                    break
            frame = frame.f_back
        for frame in reversed(found):
            code = frame.f_code
            if frame.f_trace is None and not code.co_flags & _RESUMABLE:
                frame.f_trace = _Callers(caller, bound)
            stack = self._frames.get((id(code), frame.f_lasti, caller))
            caller = self._define(code, frame.f_lasti, caller) if stack is None else stack
        return caller

    def below(self, frame: FrameType, stop: FrameType | None = None) -> int:
        """As `current` for the frame's caller, which cannot move while the frame runs."""
        known, bound = frame.f_trace, id(stop or self.outermost)
        if type(known) is _Callers and known.bound == bound:
            return known.stack
        stack = self.current(frame.f_back, stop)
        if known is None and not frame.f_code.co_flags & _RESUMABLE:
            frame.f_trace = _Callers(stack, bound)
        return stack

    def chain(self, places: Iterable[tuple[CodeType, int]]) -> int:
        """A stack from code objects and their instruction offsets, outermost first."""
        caller = NONE
        for code, offset in places:
            stack = self._frames.get((id(code), offset, caller))
            caller = self._define(code, offset, caller) if stack is None else stack
        return caller

    def line(self, path: str, line: int) -> int:
        """The range of a line, without its indentation."""
        lines = self._code.text_of(path).replace("\r\n", "\n").split("\n")
        text = lines[line - 1].encode(errors="replace") if 0 < line <= len(lines) else b""
        indent = len(text) - len(text.lstrip())
        return self.range(path, line, indent, line, max(indent, len(text.rstrip())))

    def definition(self, code: CodeType) -> int:
        """The range of a function's `def` line, or NONE if it is not the user's."""
        path = self._code.path_of(code.co_filename)
        if not path:
            return NONE
        # A decorated function starts at its first decorator.
        lines = self._code.text_of(path).split("\n")
        following = enumerate(lines[code.co_firstlineno - 1 :], code.co_firstlineno)
        headers = (number for number, text in following if f"def {code.co_name}" in text)
        return self.line(path, next(headers, code.co_firstlineno))

    def at(self, code: CodeType, positions: Iterable[int | None], caller: int) -> int:
        """Adds a frame at an instruction's positions, if the code is the user's."""
        path = self._code.path_of(code.co_filename)
        if not path:
            return caller
        line, end_line, column, end_column = positions
        if line and end_line and column is not None and end_column is not None:
            place = self.range(path, line, column, end_line, end_column)
        else:
            place = self.line(path, line or code.co_firstlineno)
        if resumes(code) and caller != NONE:
            caller = self._callers[caller]
        return self.frame(place, function_name(code), caller)

    def range_of(self, frame: int) -> int:
        return self._ranges.get(frame, NONE)

    def _define(self, code: CodeType, offset: int, caller: int) -> int:
        self._alive.append(code)
        positions = itertools.islice(code.co_positions(), max(offset, 0) // 2, None)
        stack = self._frames[id(code), offset, caller] = self.at(code, next(positions), caller)
        return stack


class _Callers:
    """The stack below a running frame, up to the frame whose identity is `bound`.

    It is kept as the frame's trace function, its one free attribute: a table of frames would keep
    their tensors alive.
    """

    __slots__ = ("bound", "stack")

    def __init__(self, stack: int, bound: int) -> None:
        self.stack = stack
        self.bound = bound

    def __call__(self, *_: object) -> None:
        pass
