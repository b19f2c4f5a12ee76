"""What the processes of a run must share, in files that are only appended to."""

from __future__ import annotations

import json
import posix
from typing import Any

MAX_NOTES = 50_000
_UNWATCHED = ("/proc/", "/sys/", "/dev/")


class Journal:
    def __init__(self, path: str) -> None:
        self._path = path
        self._offset = 0

    def append(self, *entry: Any) -> None:
        descriptor = posix.open(self._path, posix.O_WRONLY | posix.O_APPEND | posix.O_CREAT, 0o600)
        try:
            posix.write(descriptor, (json.dumps(entry) + "\n").encode())
        finally:
            posix.close(descriptor)

    def read_new(self) -> list[list[Any]]:
        """The entries that any process has appended since the last call."""
        try:
            size = posix.stat(self._path).st_size
        except FileNotFoundError:
            return []
        if size == self._offset:
            return []
        descriptor = posix.open(self._path, posix.O_RDONLY)
        try:
            data = posix.pread(descriptor, size - self._offset, self._offset)
        finally:
            posix.close(descriptor)
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        return [json.loads(line) for line in whole.splitlines()]


class Notes:
    """What a run depended on, and what the guard did about it. Each is noted once.

    Inputs are `read`, `found` (only looked at), `listed` or `missing`. `untracked` says that the
    run also depended on something else.
    """

    def __init__(self, scratch: str) -> None:
        self._journal = Journal(f"{scratch}/notes")
        self._ignored = (*_UNWATCHED, f"{scratch}/")
        self._noted: set[tuple[str, str]] = set()
        self._all: dict[tuple[str, str], None] = {}

    def add(self, kind: str, subject: str = "") -> None:
        if len(self._noted) >= MAX_NOTES:
            kind, subject = "untracked", ""
        if (kind, subject) not in self._noted:
            self._noted.add((kind, subject))
            self._journal.append(kind, subject)

    def add_input(self, kind: str, path: str) -> None:
        if not f"{path}/".startswith(self._ignored) or path.startswith("/dev/shm/"):
            self.add(kind, path)

    def subjects(self, *kinds: str) -> list[str]:
        """What all processes of the run have noted under these kinds, in order."""
        self._all.update(dict.fromkeys(map(tuple, self._journal.read_new())))
        return list(dict.fromkeys(subject for kind, subject in self._all if kind in kinds))
