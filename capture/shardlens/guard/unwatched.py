"""The guard's own calls on absolute paths, which the kernel does not report to the supervisor.

For such a path the kernel ignores the descriptor of a folder, so a false one can serve as a mark.
"""

from __future__ import annotations

import os
import posix
import stat

MARK = -77


def mode_of(real: str, dir_fd: int = MARK) -> int:
    """0 for what does not exist."""
    try:
        return posix.lstat(real, dir_fd=dir_fd).st_mode
    except OSError:
        return 0


def exists(real: str) -> bool:
    """Follows a symbolic link."""
    return posix.access(real, os.F_OK, dir_fd=MARK)


def names_in(real: str) -> list[str]:
    descriptor = posix.open(real, os.O_RDONLY | os.O_DIRECTORY, dir_fd=MARK)
    try:
        return posix.listdir(descriptor)
    finally:
        posix.close(descriptor)


def make_folders(real: str) -> None:
    if not stat.S_ISDIR(mode_of(real)):
        make_folders(os.path.dirname(real))
        try:
            posix.mkdir(real, dir_fd=MARK)
        except FileExistsError:
            if not stat.S_ISDIR(mode_of(real)):
                raise
