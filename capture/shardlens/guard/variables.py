"""Notes the environment variables that Python reads, from before torch is imported."""

from __future__ import annotations

import os
import sys
from typing import Any

from shardlens.guard.divergence import diverge, diverge_unless_trusted, tells_rank
from shardlens.guard.hooks import TRUSTED, Function, calling_package, redirect
from shardlens.guard.imports import is_library, module_files
from shardlens.guard.journal import Notes


class Variables:
    def __init__(self) -> None:
        self.before_the_run: set[str] = set()
        self.notes: Notes | None = None

    def plant(self) -> None:
        redirect(os._Environ, "__getitem__", self._get)
        for name in ("__setitem__", "__delitem__"):
            redirect(os._Environ, name, _change)
        redirect(os._Environ, "__iter__", self._iterate)

    def _get(self, original: Function, environment: Any, name: Any) -> Any:
        if isinstance(name, str | bytes):
            self.note_read(name)
        return original(environment, name)

    def _iterate(self, original: Function, environment: Any) -> Any:
        self.note_listing()
        return original(environment)

    def note_read(self, name: str | bytes) -> None:
        # torch looks for compilers on PATH, and copies the environment for them.
        is_passed_on, text = not _is_traced() and _is_passed_on(name), os.fsdecode(name)
        if tells_rank(text):
            (diverge_unless_trusted if is_passed_on else diverge)()
        if not is_passed_on:
            if self.notes:
                self.notes.add("variable", text)
            else:
                self.before_the_run.add(text)

    def note_listing(self) -> None:
        if self.notes and _is_traced():
            self.notes.add("environment", "all")
        elif self.notes and (package := calling_package()) not in TRUSTED:
            files = module_files([sys.modules.get(package)])
            self.notes.add("environment", "most" if any(map(is_library, files)) else "all")


def _change(original: Function, environment: Any, name: Any, /, *value: Any) -> None:
    if isinstance(name, str | bytes) and tells_rank(os.fsdecode(name)):
        diverge()
    original(environment, name, *value)


def _is_traced() -> bool:
    """Whether a tracer makes the note, for code that could be anybody's."""
    return sys._getframe(2).f_globals is not globals()


def _is_passed_on(name: str | bytes) -> bool:
    """Whether the read is one of a whole copy, which has been judged, or torch's of PATH."""
    frame = sys._getframe(4)
    is_copied = frame.f_code.co_name in ("copy", "__iter__") and frame.f_globals["__name__"] in (
        "os",
        "collections.abc",
    )
    # `platform.architecture()` copies it with `dict`, for the program `file`.
    is_copied |= frame.f_globals.get("__name__") == "platform"
    return is_copied or (name == "PATH" and calling_package() in TRUSTED)


variables = Variables()
UNTRACEABLE = (Variables.note_read, Variables.note_listing)
"""A tracer must call these as they are: it can trace `os.environ`, but no look at the stack."""
