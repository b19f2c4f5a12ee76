"""Replaces attributes of torch for the length of a run."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any

import torch

from shardlens.warm.holders import holders

Function = Callable[..., Any]

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
WORKER_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_DYNAMO_VARIABLES = os.path.join(TORCH_FOLDER, "_dynamo", "variables", "")
_ABSENT = object()


class Patches:
    """A set of replacements that can be undone together."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []
        self._feature = ""
        self.unavailable: dict[str, str] = {}
        """The features that could not be patched in, and why."""

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    @contextlib.contextmanager
    def feature(self, name: str) -> Iterator[None]:
        """Patches that stand or fall together, on private names that a new torch may lack."""
        start, outer, self._feature = len(self._originals), self._feature, name
        try:
            yield
        except (AttributeError, ImportError) as error:
            self.undo(start)
            self.unavailable[name] = str(error)
        finally:
            self._feature = outer

    def set(self, owner: Any, name: str, value: Any) -> None:
        self._originals.append((owner, name, vars(owner).get(name, _ABSENT)))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, replacement: Function, everywhere: bool = False) -> None:
        """Routes calls to `replacement(original, *args, **kwargs)`, if this torch has the name.

        Within a `feature`, a missing name switches the feature off.
        A call with arguments that only the original knows goes to that, and the loss is noted.
        With `everywhere`, torch's modules that imported the function by name follow too.
        """
        original = getattr(owner, name) if self._feature else getattr(owner, name, None)
        if original is None:
            return
        feature = self._feature or f"`{name}`"

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                return replacement(original, *args, **kwargs)
            except TypeError as error:
                has_run = error.__traceback__ and error.__traceback__.tb_next
                if has_run:
                    raise
            if _takes(original, args, kwargs):
                self.unavailable[feature] = f"`{name}` takes other arguments"
            return original(*args, **kwargs)

        if inspect.isbuiltin(original):
            _tell_torchscript(original, wrapper)
        static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        self.set(owner, name, staticmethod(wrapper) if static else wrapper)
        if everywhere:
            for module in holders.of(name):
                if vars(module).get(name) is original:
                    self.set(module, name, wrapper)

    def enclose(
        self,
        owner: Any,
        name: str,
        scope: Callable[[], AbstractContextManager[Any]],
        everywhere: bool = False,
    ) -> None:
        """Runs each call inside `scope()`."""

        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            with scope():
                return original(*args, **kwargs)

        self.wrap(owner, name, call, everywhere)

    def undo(self, keep: int = 0) -> None:
        while len(self._originals) > keep:
            owner, name, original = self._originals.pop()
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def _takes(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def _tell_torchscript(original: Function, wrapper: Function) -> None:
    """Where a torch has it, it knows built-in functions by identity, and would look for source."""
    known = sys.modules.get("torch.jit._builtins")
    if known and (operator := known._find_builtin(original)):
        known._register_builtin(wrapper, operator)


def calling_frame() -> FrameType:
    """The nearest caller outside the worker."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(WORKER_FOLDER):
        frame = frame.f_back
    return frame


def calling_file() -> str:
    return calling_frame().f_code.co_filename


def called_by_torch() -> bool:
    """When Dynamo evaluates a call, the caller is the code that it traces."""
    frame = calling_frame()
    file = frame.f_code.co_filename
    if file.startswith(_DYNAMO_VARIABLES) and (translator := frame.f_locals.get("tx")):
        file = translator.f_code.co_filename
    return file.startswith(TORCH_FOLDER)
