"""What the processes of a run must share, in files that are only appended to."""

from __future__ import annotations

import contextlib
import errno
import json
import os
import posix
from typing import Any

from shardlens.guard.unwatched import MARK

MAX_NOTES = 50_000
_UNWATCHED = ("/proc/", "/sys/", "/dev/")
_WORKER = os.path.dirname(os.path.dirname(os.path.realpath(__file__))) + "/"


class Journal:
    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0

    def append(self, *entry: Any) -> None:
        flags = posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT
        descriptor = posix.open(self._path, flags, 0o600, dir_fd=MARK)
        try:
            line = (json.dumps(entry) + "\n").encode()
            if (written := posix.write(descriptor, line)) < len(line):
                posix.ftruncate(descriptor, posix.lseek(descriptor, 0, os.SEEK_CUR) - written)
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        finally:
            posix.close(descriptor)

    def read_new(self) -> list[list[Any]]:
        """The entries that any process has appended since the last call."""
        try:
            size = posix.stat(self._path, dir_fd=MARK).st_size
        except FileNotFoundError:
            return []
        if size == self._offset:
            return []
        descriptor = posix.open(self._path, posix.O_RDONLY, dir_fd=MARK)
        try:
            data = posix.pread(descriptor, size - self._offset, self._offset)
        finally:
            posix.close(descriptor)
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        entries: list[list[Any]] = json.loads(b"[%b]" % b",".join(whole.splitlines()))
        return entries


class Notes:
    """What a run depended on, and what the guard did about it. Each is noted once.

    Inputs are `read`, `found` (only looked at), `listed`, `searched` (for installed packages),
    `missing`, a `variable`, or the `environment`. `untracked` says that the run also depended on
    something else.
    """

    def __init__(self, scratch: str) -> None:
        self._journal = Journal(f"{scratch}/notes")
        self._ignored = (*_UNWATCHED, _WORKER, f"{scratch}/")
        self._noted: set[tuple[str, str]] = set()
        self._all: dict[tuple[str, str], None] = {}

    def add(self, kind: str, subject: str = "") -> None:
        if len(self._noted) >= MAX_NOTES:
            kind, subject = "untracked", ""
        if (kind, subject) not in self._noted:
            self._noted.add((kind, subject))
            # A full disk must not break the script's reads. The run's report looks at the disk.
            with contextlib.suppress(OSError):
                self._journal.append(kind, subject)

    def add_input(self, kind: str, path: str) -> None:
        if not f"{path}/".startswith(self._ignored) or path.startswith("/dev/shm/"):
            self.add(kind, path)

    def subjects(self, *kinds: str) -> list[str]:
        """What all processes of the run have noted under these kinds, in order."""
        self._all.update(dict.fromkeys(map(tuple, self._journal.read_new())))
        return list(dict.fromkeys(subject for kind, subject in self._all if kind in kinds))
