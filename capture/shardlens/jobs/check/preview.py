"""Answers an edit from a snapshot of a run, taken just before its first forward pass.

The edited functions get new code, and the run goes on until its first backward pass has ended. Its
trace is only shown until that of a full run takes its place. On its way it leaves a later snapshot,
just before an edited `forward` is first called.

Where the script's imports are slow, a snapshot from their end answers all other edits: the user's
files run again from the top, and the libraries stay.
"""

from __future__ import annotations

import functools
import gc
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.modules import forward_code
from shardlens.record.session import Session
from shardlens.request import Record, Request, Send, Snapshots
from shardlens.script import edits, launch, reloading
from shardlens.script.user_code import UserCode

_FIRST = ("begin", "file", "range")
"""These records refer to no others."""
_SLOW_IMPORTS_SECONDS = 0.3


class _Change(NamedTuple):
    path: str
    text: str
    edit: edits.Edit


class _Edited(NamedTuple):
    functions: list[FunctionType]
    old_code: CodeType
    code: CodeType
    path: str
    header: int


class Preview:
    """It stands between a session and `send`, since a resumed run must send all records again."""

    def __init__(self, send: Send, snapshots: Snapshots) -> None:
        self._send = send
        self._snapshots = snapshots
        self._sent: list[Record] | None = []
        """While a snapshot may follow. It keeps only those that an edit can change."""
        self._packed: list[Callable[[], None]] = []
        self._functions: dict[tuple[str | None, int, str], list[FunctionType]] = defaultdict(list)
        self._changes: list[_Change] = []
        self._edited: list[_Edited] = []
        self._texts: dict[str, tuple[str, int, dict[int, int]]] = {}
        """By path: the new text, the line after which its code lies, and where old lines went."""
        self._paths: list[str] = []
        self._is_resumed = self._is_restarted = False
        self._hook = Patches()

    def send(self, records: list[Record]) -> None:
        if self._sent is not None:
            self._sent += records
        if not self._is_resumed:
            self._send(records)
            return
        if self._is_restarted and records[-1][0] == "end":
            # An error may come from running a file twice.
            self._snapshots.end()
        self._send_in_new_text(records)
        if records[-1] == ("mark", "backward") or records[-1][0] == "end":
            self._snapshots.end()

    def follow(self, session: Session) -> None:
        def take_early_snapshot() -> None:
            session.on_imported = None
            if time.monotonic() - start > _SLOW_IMPORTS_SECONDS and reloading.is_possible():
                self._offer_restart(session)

        def take_first_snapshot(*_: object) -> None:
            session.on_imported = session.training.on_root_call = None
            if self._take_snapshot(session, functools.partial(self._find_functions, session)):
                events.module_call.subscribe(self._hook, functools.partial(self._call, session))
            else:
                self._sent = None

        start = time.monotonic()
        session.on_imported = take_early_snapshot
        session.training.on_root_call = take_first_snapshot

    def _offer_restart(self, session: Session) -> None:
        code = session.simulation.code
        session.writer.flush()
        unload = functools.partial(reloading.unload, code, self._snapshots.end)
        if not (request := self._snapshots.take(unload, lambda _: True, early=True)):
            return
        for path, _, text in code.take_buffers(request.buffers):
            code.replace_text(path, text)
        sent, self._sent = self._sent or [], None
        self._is_resumed = self._is_restarted = True
        session.training.on_root_call = None
        self._send_in_new_text([_after_restart(code, each) for each in sent if each[0] != "seen"])
        session.writer.fact("restarted")
        session.writer.mark("step")  # A full run is needed in any case, and can start.
        raise launch.Restart

    def _call(
        self, session: Session, proceed: Function, module: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Leaves a snapshot before the edited code, and publishes at the first return after it."""
        if self._sent is not None and self._is_first_edited(session, module):
            # The next edit is likely to be of the same function.
            is_resumed = self._take_snapshot(session, functools.partial(self._revert, session))
            if not is_resumed or self._is_first_edited(session, module):
                self._sent = None
        result = proceed(module, *args, **kwargs)
        edited = self._edited
        has_run = edited and all(session.has_run(each.path, each.header) for each in edited)
        if has_run and not _is_inside([each.code for each in edited]):
            self._edited = []
            self._hook.undo()
            session.writer.fact("first_layer")
            session.writer.mark("forward")
        return result

    def _is_first_edited(self, session: Session, module: Any) -> bool:
        forward = forward_code(type(module))
        return (
            any(forward is each.code for each in self._edited)
            and not any(session.has_run(each.path, each.header) for each in self._edited)
            and session.recorder.is_live()
        )

    def _take_snapshot(self, session: Session, prepare: Callable[[], None]) -> bool:
        """Returns whether this is now a run that goes on from it."""

        def prepare_and_pack() -> None:
            prepare()
            sent = self._sent or []
            self._sent = [record for record in sent if record[0] in _FIRST]
            self._packed.append(self._snapshots.pack([r for r in sent if r[0] not in _FIRST]))

        session.writer.flush()
        if not self._snapshots.take(prepare_and_pack, functools.partial(self._take_edits, session)):
            return False
        self._is_resumed = True
        if not all(self._apply(session, *change) for change in self._changes):
            self._snapshots.end()
        self._send_in_new_text(self._sent or [])
        for send in self._packed:
            send()
        return True

    def _find_functions(self, session: Session) -> None:
        for function in gc.get_objects():
            if type(function) is FunctionType:
                code = function.__code__
                path = session.simulation.code.path_of(code.co_filename)
                self._functions[path, code.co_firstlineno, code.co_name].append(function)

    def _revert(self, session: Session) -> None:
        """None of the new code has run, so this leaves a snapshot of the old."""
        for each in self._edited:
            for function in each.functions:
                function.__code__ = each.old_code
        for path, (_, offset, _) in self._texts.items():
            session.simulation.code.truncate_text(path, offset)
        self._edited, self._texts, self._paths = [], {}, []

    def _take_edits(self, session: Session, request: Request) -> bool:
        """Notes what a request's buffers change. Returns whether this snapshot can answer it."""
        self._changes = []
        for path, old, new in session.simulation.code.take_buffers(request.buffers):
            edit = edits.compare(old, new)
            if edit is None or any(
                session.has_run(path, was.header)
                or not self._functions.get((path, was.first, was.name))
                for was, _ in edit.functions
            ):
                return False
            self._changes.append(_Change(path, new, edit))
        return True

    def _apply(self, session: Session, path: str, text: str, edit: edits.Edit) -> bool:
        """Gives the edited functions their new code, if they can take it."""
        user_code = session.simulation.code
        # The rest of the file keeps its old code, so the new code lies below the old text.
        offset = user_code.append_text(path, text)
        self._texts[path] = text, offset, edit.lines
        for was, now in edit.functions:
            functions = self._functions[path, was.first, was.name]
            old = functions[0].__code__
            try:
                module = user_code.compile_excerpt("\n" * offset + edit.excerpt, old.co_filename)
                place = (now.first + offset, now.name)
                code = next(c for c in _within(module) if (c.co_firstlineno, c.co_name) == place)
            except (SyntaxError, StopIteration):
                return False
            if code.co_freevars != old.co_freevars:
                return False
            for function in functions:
                function.__code__ = code
            self._edited.append(_Edited(functions, old, code, path, now.header + offset))
        return True

    def _send_in_new_text(self, records: list[Record]) -> None:
        self._send([self._in_new_text(r) if r[0] in ("file", "range") else r for r in records])

    def _in_new_text(self, record: Record) -> Record:
        if record[0] == "file":
            self._paths.append(path := record[1]["path"])
            is_edited = path in self._texts
            return ("file", {"path": path, "text": self._texts[path][0]}) if is_edited else record
        _, file, line, column, end_line, end_column = record
        if self._paths[file] not in self._texts:
            return record
        _, offset, lines = self._texts[self._paths[file]]
        first, last = (n - offset if n > offset else lines.get(n) for n in (line, end_line))
        # What stood on a line that has changed is nowhere now.
        return (
            "range",
            file,
            *((first, column, last, end_column) if first and last else (1, 0, 1, 0)),
        )


def _after_restart(code: UserCode, record: Record) -> Record:
    if record[0] != "file":
        return record
    return "file", record[1] | {"text": code.text_of(record[1]["path"])}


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
