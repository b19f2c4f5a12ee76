"""Notes that a run has used native code, whose reads of variables no hook sees.

Where the kernel does not report the calls on files, its reads of those are unknown too.
"""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Mapping
from importlib.machinery import EXTENSION_SUFFIXES
from typing import Any

from shardlens.guard.divergence import diverge
from shardlens.guard.files import Files
from shardlens.guard.hooks import TRUSTED, Function, calling_package, redirect
from shardlens.guard.imports import module_files
from shardlens.guard.journal import Notes

# What these read goes through Python, or through `libraries.py`.
_KNOWN = {*sys.stdlib_module_names, "torch", "triton", "numpy", "safetensors"}


def install(notes: Notes) -> None:
    def find_symbol(original: Function, library: Any, name: Any) -> Any:
        if calling_package() not in TRUSTED:
            diverge()
            notes.add("native")
        return original(library, name)

    redirect(ctypes.CDLL, "__getitem__", find_symbol)


def has_unknown_extension(modules: Mapping[str, object]) -> bool:
    others = [module for name, module in modules.items() if name.partition(".")[0] not in _KNOWN]
    return any(path.endswith(tuple(EXTENSION_SUFFIXES)) for path in module_files(others))


def audit_opens(files: Files) -> None:
    """Sees `io.FileIO` and `io.open_code`. The hook slows all audited calls, `id` among them."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        # `os.open` has no mode. It is redirected, and so is what opens a file through it.
        if event == "open" and arguments[1] == "r" and not isinstance(arguments[0], int):
            is_redirected = sys._getframe(1).f_globals.get("__name__") == Files.__module__
            if not is_redirected and "/__pycache__/" not in os.fsdecode(arguments[0]):
                files.for_reading(arguments[0])

    sys.addaudithook(audit)
