"""What `os.scandir` gives for a folder of the overlay."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterable
from typing import Any


class Entry:
    """Stands for an `os.DirEntry`, which cannot be constructed."""

    def __init__(self, name: Any, path: Any, view: str, kind: int) -> None:
        """`kind` is that of `kind_of`. Like a real entry, it keeps the one that was listed."""
        self.name = name
        self.path = path
        self._view = view
        self._kind = kind

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self._view, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISDIR, follow_symlinks)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._is(stat.S_ISREG, follow_symlinks)

    def is_symlink(self) -> bool:
        return self._is(stat.S_ISLNK, follow=False)

    def is_junction(self) -> bool:
        return False

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"

    def _is(self, kind: Callable[[int], bool], follow: bool) -> bool:
        try:
            return kind(self._kind or self.stat(follow_symlinks=follow).st_mode)
        except FileNotFoundError:
            return False


def kind_of(entry: os.DirEntry[str]) -> int:
    """The mode of a folder or a plain file. Else 0: a link may lead to what the run has changed."""
    if entry.is_dir(follow_symlinks=False):
        return stat.S_IFDIR
    return stat.S_IFREG if entry.is_file(follow_symlinks=False) else 0


class Listing:
    def __init__(self, entries: Iterable[Entry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def __enter__(self) -> Listing:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter(())
