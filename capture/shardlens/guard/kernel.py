"""Finds out, once for a worker, which of the kernel's means an ordinary process may use here."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from shardlens.guard import landlock, mounts, seccomp


class Kernel(NamedTuple):
    landlock: int = 0
    """Its version; 0 if there is none."""
    namespaces: bool = False
    seccomp: bool = False


def examine(folder: str) -> Kernel:
    """Leaves files in `folder`."""
    if sys.platform != "linux":
        return Kernel()
    can_watch = _succeeds(lambda: seccomp.watch(looks=True))
    # Unwatched, an overlay copies files of any size, and the ranks miss each other's changes.
    may_mount = can_watch and not os.environ.get("SHARDLENS_NO_NAMESPACES")
    can_mount = may_mount and _succeeds(lambda: mounts.try_out(folder))
    return Kernel(landlock.landlock_version(), can_mount, can_watch)


def _succeeds(attempt: Callable[[], object]) -> bool:
    """In a fork, since there is no way back from half a namespace."""
    if pid := os.fork():
        return os.waitpid(pid, 0)[1] == 0
    status = 1
    try:
        attempt()
        status = 0
    finally:
        os._exit(status)
