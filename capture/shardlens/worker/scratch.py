"""The worker's temporary folder, which holds one folder for each run."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile

_PREFIX = "shardlens-"
_LOCK = "worker.lock"


def create() -> str:
    """Makes the folder, and removes those of workers that were killed with all their processes."""
    folder = os.path.realpath(tempfile.mkdtemp(prefix=_PREFIX))
    # The lock is held until the keeper and the supervisor are gone. It gets its name once held.
    lock, unnamed = tempfile.mkstemp(dir=folder)
    with contextlib.suppress(OSError):
        fcntl.flock(lock, fcntl.LOCK_EX)
        os.rename(unnamed, os.path.join(folder, _LOCK))
        for entry in list(os.scandir(os.path.dirname(folder))):
            if entry.name.startswith(_PREFIX) and entry.path != folder:
                _remove_if_abandoned(entry.path)
    return folder


def remove(folder: str) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.isdir(folder):
        # The script took away permissions on folders of its own.
        for parent, folders, _ in os.walk(folder):
            for path in (os.path.join(parent, name) for name in folders):
                if not os.path.islink(path):
                    with contextlib.suppress(OSError):
                        os.chmod(path, 0o700)
        shutil.rmtree(folder, ignore_errors=True)


def _remove_if_abandoned(folder: str) -> None:
    with contextlib.suppress(OSError):
        if os.lstat(folder).st_uid == os.getuid() and not os.path.islink(folder):
            with open(os.path.join(folder, _LOCK), "r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(folder)
