"""Keeps compiled modules in the worker's own folder, and so out of the user's.

Writing none at all would have each run compile anew the libraries that were installed without.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import io
import os
import posix
import sys
import time
import zlib
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from typing import Any

from shardlens.guard.hooks import Function, redirect
from shardlens.guard.imports import is_library
from shardlens.guard.unwatched import MARK, exists

FOLDER = os.path.join(os.path.dirname(os.path.realpath(__file__)), "__pycache__", "libraries")
_SETTLED_SECONDS = 60


def install() -> None:
    def get_data(original: Function, loader: Any, path: Any) -> bytes:
        if not (isinstance(path, str) and path.endswith(".pyc") and "/__pycache__/" in path):
            return original(loader, path)
        # Its source is noted as an input. This need not wait for the supervisor.
        kept = FOLDER + path if exists(FOLDER + path) else os.path.abspath(path)
        with io.FileIO(posix.open(kept, os.O_RDONLY, dir_fd=MARK)) as file:
            return file.readall()

    def set_data(original: Function, loader: Any, path: str, *args: Any, **kwargs: Any) -> None:
        # Python tells stale bytecode by the second, too coarsely for files that are being edited.
        is_settled = time.time() - loader.path_stats(loader.path)["mtime"] > _SETTLED_SECONDS
        if path.startswith("/") and (is_library(path) or is_settled):
            original(loader, FOLDER + path, *args, **kwargs)

    with contextlib.suppress(OSError):
        os.makedirs(FOLDER, exist_ok=True)
    redirect(SourceFileLoader, "get_data", get_data)
    redirect(SourceFileLoader, "set_data", set_data)


def keep(name: str, version: bytes, make: Callable[[], bytes]) -> bytes:
    """What `make` gave for the latest version of `name`. Ranks wait for the one that makes it."""
    digest = hashlib.blake2b(os.fsencode(name), digest_size=16).hexdigest()
    path, flags = f"{FOLDER}/{digest}.{sys.implementation.cache_tag}", os.O_RDWR | os.O_CREAT
    try:
        file = io.FileIO(posix.open(path, flags | os.O_APPEND, 0o644, dir_fd=MARK), "r+")
    except OSError:
        return make()
    with file:
        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        head, made = file.read(len(version) + 4), file.readall()
        if head != version + zlib.crc32(made).to_bytes(4):
            made = make()
            with contextlib.suppress(OSError):
                file.truncate(0)
                file.write(version + zlib.crc32(made).to_bytes(4) + made)
        return made
