"""Lets code that defines Triton kernels be imported where Triton is not installed.

torch itself must go on finding none, or Inductor would use it, so `sys.modules` stays as it is.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import textwrap
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from shardlens.patching.callers import TORCH_FOLDER
from shardlens.patching.patches import Function, Patches


def substitute_triton(patches: Patches, run: Callable[..., None]) -> None:
    """`run` gets a kernel and the arguments of its launch."""

    def jit(function: Function | None = None, **_: Any) -> Any:
        return _Kernel(function, run) if function else jit

    def configure(*_: Any, **__: Any) -> Function:
        return lambda kernel: kernel

    triton = _Anything(
        __version__="3.6.0",
        jit=jit,
        autotune=configure,
        heuristics=configure,
        cdiv=lambda a, b: (a + b - 1) // b,
        next_power_of_2=lambda n: 1 << (n - 1).bit_length(),
    )

    def load(
        name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
    ) -> Any:
        package, *path = name.split(".")
        importer = package == "triton" and not level and (globals or {}).get("__file__")
        if not importer or importer.startswith(TORCH_FOLDER):
            return real_import(name, globals, locals, fromlist, level)
        return functools.reduce(getattr, path, triton) if fromlist else triton

    real_import = builtins.__import__
    patches.set("builtins:__import__", load)
    patches.set("torch.library:wrap_triton", lambda kernel: kernel)


def hide_launches_from_dynamo(patches: Patches) -> None:
    """With Triton a launch is no graph break. Its substitute would be one."""

    original = _Kernel.__getitem__

    def launcher(kernel: _Kernel, grid: Any) -> Function:
        return _skip if torch.compiler.is_dynamo_compiling() else original(kernel, grid)

    patches.set_own(_Kernel, "__getitem__", launcher)


def _skip(*_: Any, **__: Any) -> None:
    pass


class _Kernel:
    def __init__(self, function: Function, run: Callable[..., None]) -> None:
        self.fn = function
        self.arg_names = list(inspect.signature(function).parameters)
        self._run = run

    @functools.cached_property
    def src(self) -> str:
        return textwrap.dedent(inspect.getsource(self.fn))

    def __getitem__(self, grid: Any) -> Function:
        return functools.partial(self._run, self)


class _Anything(SimpleNamespace):
    """A module, type or constant of which only kernels make use."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __getattr__(self, name: str) -> _Anything:
        if name.startswith("__"):
            raise AttributeError(name)
        return vars(self).setdefault(name, _Anything())

    def __call__(self, *args: Any, **kwargs: Any) -> _Anything:
        return _Anything()

    __or__ = __ror__ = __call__
