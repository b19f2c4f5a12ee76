"""Replaces the attributes that `patching/table/` declares, for the length of a run or a block."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

from shardlens.patching import resolution
from shardlens.patching.features import Target
from shardlens.patching.holders import holders
from shardlens.patching.imports import after_import

Function = Callable[..., Any]

_ABSENT = object()


class Patches:
    """A set of replacements that can be undone together.

    A target is "module:attribute", as the table has it. It is patched when its module is imported,
    and not at all on a torch that it is not declared for. If it is missing, `resolution` is told.
    """

    def __init__(self) -> None:
        self._undoing = contextlib.ExitStack()
        self._times_undone = 0

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def wrap(self, target: str, replacement: Function, everywhere: bool = False) -> None:
        """Routes calls to `replacement(original, *args, **kwargs)`.

        A call with arguments that only the original knows goes to that, and the loss is reported.
        With `everywhere`, torch's modules that imported the function by name follow too.
        """
        self.replace(target, lambda original: _wrapper(target, original, replacement), everywhere)

    def enclose(
        self,
        target: str,
        scope: Callable[[], AbstractContextManager[Any]],
        everywhere: bool = False,
    ) -> None:
        """Runs each call inside `scope()`."""

        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            with scope():
                return original(*args, **kwargs)

        self.wrap(target, call, everywhere)

    def set(self, target: str, value: Any, everywhere: bool = False) -> None:
        self.replace(target, lambda _: value, everywhere)

    def replace(self, target: str, make: Callable[[Any], Any], everywhere: bool = False) -> None:
        """Puts `make(original)` in the target's place. A static or class method stays one."""
        declared, times_undone = resolution.declared(target), self._times_undone
        if declared is None:
            return

        def apply(module: ModuleType) -> None:
            is_wanted = times_undone == self._times_undone
            if is_wanted and (owner := resolution.owner(declared, module)) is not None:
                self._replace(owner, declared, make, everywhere)

        if declared.module not in sys.modules:
            resolution.await_import(declared)
        after_import(declared.module, apply)

    def set_own(self, owner: Any, name: str, value: Any) -> None:
        """For an attribute of one object, or one that shardlens defines: nothing to declare."""
        stored = vars(owner).get(name, _ABSENT)
        original = getattr(owner, name, _ABSENT) if stored is _ABSENT else stored
        setattr(owner, name, value)
        # A setting of torch, like a property, is kept elsewhere than in its owner's dictionary.
        if stored is _ABSENT and name in vars(owner):
            self.on_undo(functools.partial(delattr, owner, name))
        else:
            self.on_undo(functools.partial(setattr, owner, name, original))

    def wrap_own(self, owner: Any, name: str, replacement: Function) -> None:
        """As `wrap`, for a method of one object."""
        self.set_own(owner, name, functools.partial(replacement, getattr(owner, name)))

    def on_undo(self, callback: Callable[[], object]) -> None:
        self._undoing.callback(callback)

    def undo(self) -> None:
        self._times_undone += 1
        self._undoing.close()

    def _replace(
        self, owner: Any, target: Target, make: Callable[[Any], Any], everywhere: bool
    ) -> None:
        name = target.path.rpartition(".")[2]
        stored = inspect.getattr_static(owner, name, None)
        is_bound = isinstance(stored, staticmethod | classmethod)
        original = stored.__func__ if is_bound else getattr(owner, name, None)
        value = make(original)
        stays_bound = is_bound and inspect.isfunction(value)
        self.set_own(owner, name, type(stored)(value) if stays_bound else value)
        for module in holders.of(name) if everywhere else ():
            if vars(module).get(name) is original:
                self.set_own(module, name, value)


def _wrapper(target: str, original: Function, replacement: Function) -> Function:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return replacement(original, *args, **kwargs)
        except TypeError as error:
            has_run = error.__traceback__ and error.__traceback__.tb_next
            if has_run:
                raise
        return _call_unpatched(target, original, args, kwargs)

    if inspect.isbuiltin(original):
        _tell_torchscript(original, wrapper)
    else:
        # TorchScript would compile the original's source with this file's globals.
        vars(wrapper).setdefault("__prepare_scriptable__", lambda: original)
    return wrapper


def _call_unpatched(
    target: str, original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """If the original refuses the arguments too, the fault is the caller's."""
    is_accepted = True
    try:
        return original(*args, **kwargs)
    except TypeError:
        is_accepted = False
        raise
    finally:
        if is_accepted:
            resolution.report(target, "takes other arguments")


def _tell_torchscript(original: Function, wrapper: Function) -> None:
    """Where a torch has it, it knows built-in functions by identity, and would look for source."""
    known = sys.modules.get("torch.jit._builtins")
    if known and (operator := known._find_builtin(original)):
        known._register_builtin(wrapper, operator)
