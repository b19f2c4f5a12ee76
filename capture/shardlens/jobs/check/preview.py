"""Answers an edit from a snapshot of a run, taken just before its first forward pass.

The edited functions get new code, and the run goes on until its first backward pass has ended. Its
trace is only shown until that of a full run takes its place.
"""

from __future__ import annotations

import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.session import Session
from shardlens.request import Record, Request, Send, Snapshots
from shardlens.script import edits


class _Edited(NamedTuple):
    code: CodeType
    path: str
    header: int


class Preview:
    """It stands between a session and `send`, since a resumed run must send all records again."""

    def __init__(self, send: Send, snapshots: Snapshots) -> None:
        self._send = send
        self._snapshots = snapshots
        self._sent: list[Record] | None = []
        self._functions: dict[tuple[str | None, int, str], list[FunctionType]] = defaultdict(list)
        self._edited: dict[str, tuple[str, int, dict[int, int]]] = {}
        """By path: the new text, the line after which its code lies, and where old lines went."""
        self._paths: list[str] = []
        self._is_resumed = False

    def send(self, records: list[Record]) -> None:
        if self._sent is not None:
            self._sent += records
        if not self._is_resumed:
            self._send(records)
            return
        self._send([self._in_new_text(r) if r[0] in ("file", "range") else r for r in records])
        if records[-1] == ("mark", "backward") or records[-1][0] == "end":
            self._snapshots.end()

    def wait_for_first_call(self, session: Session) -> None:
        session.training.on_root_call = lambda *_: self._take_snapshot(session)

    def _take_snapshot(self, session: Session) -> None:
        session.training.on_root_call = None
        session.writer.flush()
        sent, self._sent = self._sent or [], None
        request = self._snapshots.take(functools.partial(self._find_functions, session))
        if request is None:
            return
        self._is_resumed = True
        edited = self._apply(session, request)
        if edited is None:
            self._snapshots.end()
        self.send(sent)
        _publish_after(edited, session)

    def _find_functions(self, session: Session) -> None:
        for function in gc.get_objects():
            if type(function) is FunctionType:
                code = function.__code__
                path = session.simulation.code.path_of(code.co_filename)
                self._functions[path, code.co_firstlineno, code.co_name].append(function)

    def _apply(self, session: Session, request: Request) -> list[_Edited] | None:
        """Returns the functions that were given new code; None if the edits need a full run."""
        user_code, edited = session.simulation.code, []
        for path, old, new in user_code.take_buffers(request.buffers):
            edit = edits.compare(old, new)
            if edit is None or any(session.has_run(path, was.header) for was, _ in edit.functions):
                return None
            # The rest of the file keeps its old code, so the new code lies below the old text.
            offset = user_code.append_text(path, new)
            self._edited[path] = new, offset, edit.lines
            for was, now in edit.functions:
                functions = self._functions.get((path, was.first, was.name))
                if not functions:
                    return None
                filename = functions[0].__code__.co_filename
                try:
                    module = user_code.compile_excerpt("\n" * offset + edit.excerpt, filename)
                    place = (now.first + offset, now.name)
                    code = next(
                        c for c in _within(module) if (c.co_firstlineno, c.co_name) == place
                    )
                except (SyntaxError, StopIteration):
                    return None
                if code.co_freevars != functions[0].__code__.co_freevars:
                    return None
                for function in functions:
                    function.__code__ = code
                edited.append(_Edited(code, path, now.header + offset))
        return edited

    def _in_new_text(self, record: Record) -> Record:
        if record[0] == "file":
            self._paths.append(path := record[1]["path"])
            is_edited = path in self._edited
            return ("file", {"path": path, "text": self._edited[path][0]}) if is_edited else record
        _, file, line, column, end_line, end_column = record
        if self._paths[file] not in self._edited:
            return record
        _, offset, lines = self._edited[self._paths[file]]
        first, last = (n - offset if n > offset else lines.get(n) for n in (line, end_line))
        # What stood on a line that has changed is nowhere now.
        return (
            "range",
            file,
            *((first, column, last, end_column) if first and last else (1, 0, 1, 0)),
        )


def _publish_after(edited: list[_Edited], session: Session) -> None:
    """When the edited code has run, and a module returns that is not inside it."""
    patches = Patches()

    def call(proceed: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = proceed(*args, **kwargs)
        has_run = edited and all(session.has_run(each.path, each.header) for each in edited)
        if has_run and not _is_inside([each.code for each in edited]):
            edited.clear()
            patches.undo()
            session.writer.fact("first_layer")
            session.writer.mark("forward")
        return result

    events.module_call.subscribe(patches, call)


def _is_inside(codes: list[CodeType]) -> bool:
    frame: Any = sys._getframe()
    while frame and not any(frame.f_code is code for code in codes):
        frame = frame.f_back
    return frame is not None


def _within(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _within(constant)
