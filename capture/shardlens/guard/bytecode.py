"""Keeps compiled modules in the worker's own folder, and so out of the user's.

Writing none at all would have each run compile anew the libraries that were installed without.
"""

from __future__ import annotations

import contextlib
import os
from importlib.machinery import SourceFileLoader
from typing import Any

from shardlens.guard.hooks import Function, redirect
from shardlens.guard.imports import is_library
from shardlens.guard.unwatched import exists

FOLDER = os.path.join(os.path.dirname(os.path.realpath(__file__)), "__pycache__", "libraries")


def install() -> None:
    def get_data(original: Function, loader: Any, path: Any) -> bytes:
        if isinstance(path, str) and path.endswith(".pyc") and exists(FOLDER + path):
            path = FOLDER + path
        return original(loader, path)

    def set_data(original: Function, loader: Any, path: str, *args: Any, **kwargs: Any) -> None:
        # Python tells stale bytecode by the second, too coarsely for files that are being edited.
        if is_library(path):
            original(loader, FOLDER + path, *args, **kwargs)

    with contextlib.suppress(OSError):
        os.makedirs(FOLDER, exist_ok=True)
    redirect(SourceFileLoader, "get_data", get_data)
    redirect(SourceFileLoader, "set_data", set_data)
