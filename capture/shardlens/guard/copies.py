"""Copies, moves and links files in the scratch folder."""

from __future__ import annotations

import errno
import os
import posix
import stat

from shardlens.guard.unwatched import MARK, mode_of, names_in

COPY_LIMIT = 256 << 20
"""Of a file with more data that is opened for update, the rest reads as zeros."""


def copy_file(source: str | None, target: str) -> None:
    """Keeps holes. Without a source, creates an empty file."""
    writing = posix.open(target, os.O_WRONLY | os.O_CREAT, 0o666, dir_fd=MARK)
    try:
        if source:
            reading = posix.open(source, os.O_RDONLY, dir_fd=MARK)
            try:
                _copy_data(reading, writing)
            finally:
                posix.close(reading)
    finally:
        posix.close(writing)


def link(source: str, target: str) -> None:
    """Copies where the first Landlock forbids links between folders, or mounts do."""
    try:
        posix.link(source, target, src_dir_fd=MARK, dst_dir_fd=MARK, follow_symlinks=False)
    except OSError as failure:
        if failure.errno != errno.EXDEV:
            raise
        if stat.S_ISLNK(mode_of(source)):
            posix.symlink(posix.readlink(source, dir_fd=MARK), target, dir_fd=MARK)
        else:
            copy_file(source, target)


def move(source: str, target: str) -> None:
    """Nothing may be at `target`."""
    try:
        posix.rename(source, target, src_dir_fd=MARK, dst_dir_fd=MARK)
    except OSError as failure:
        if failure.errno != errno.EXDEV:
            raise
        if stat.S_ISDIR(mode_of(source)):
            posix.mkdir(target, dir_fd=MARK)
            for name in names_in(source):
                move(f"{source}/{name}", f"{target}/{name}")
            posix.rmdir(source, dir_fd=MARK)
        else:
            link(source, target)
            posix.unlink(source, dir_fd=MARK)


def unshare(real: str) -> None:
    """A file that is written anew is no longer the one that other ranks may be reading."""
    if stat.S_ISREG(mode_of(real)) and posix.lstat(real, dir_fd=MARK).st_nlink > 1:
        posix.unlink(real, dir_fd=MARK)
        copy_file(None, real)


def _copy_data(reading: int, writing: int) -> None:
    size, position, copied = posix.fstat(reading).st_size, 0, 0
    while position < size and copied < COPY_LIMIT:
        try:
            position = posix.lseek(reading, position, os.SEEK_DATA)
        except OSError:  # Only a hole follows.
            break
        if not (data := posix.pread(reading, 1 << 20, position)):
            break
        written = posix.pwrite(writing, data, position)
        position, copied = position + written, copied + written
    posix.ftruncate(writing, size)
