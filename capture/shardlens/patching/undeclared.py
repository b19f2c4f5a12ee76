"""Patches that are not in the table yet."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from shardlens.patching.holders import holders
from shardlens.patching.imports import after_import

Function = Callable[..., Any]

_ABSENT = object()
UNAVAILABLE: dict[str, str] = {}


class UndeclaredPatches:
    """A set of replacements that can be undone together."""

    def __init__(self) -> None:
        self._originals: list[tuple[Any, str, Any]] = []
        self._feature = ""
        self.unavailable = UNAVAILABLE
        """The features that could not be patched in, and why."""

    def __enter__(self) -> UndeclaredPatches:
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


class Imports:
    after = staticmethod(after_import)
