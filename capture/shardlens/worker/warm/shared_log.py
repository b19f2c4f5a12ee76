"""A dictionary that the worker's children fill for each other."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import struct
import tempfile
import zlib
from collections.abc import Iterator

_HEADER = struct.Struct("16sII")  # The key's digest, then the value's length and checksum.


class SharedLog:
    """An unnamed file that forks inherit and append to. It stops growing at `limit` bytes.

    An entry is one atomic append, so a killed run leaves nothing half written.
    """

    def __init__(self, limit: int = 32 << 20) -> None:
        self._file = tempfile.TemporaryFile("ab+", buffering=0)  # noqa: SIM115
        self._limit = limit
        self._read = 0
        self._entries: dict[bytes, bytes] = {}

    def get(self, key: str) -> bytes | None:
        digest = _digest(key)
        if digest not in self._entries:
            self._catch_up()
        return self._entries.get(digest)

    def add(self, key: str, value: bytes) -> None:
        if self._read < self._limit:
            try:
                self._file.write(_HEADER.pack(_digest(key), len(value), zlib.crc32(value)) + value)
            except OSError:
                self._limit = 0

    @contextlib.contextmanager
    def turn(self, key: str) -> Iterator[None]:
        """Waits while another run works on `key`. The kernel ends the turn of a run that dies."""
        position = int.from_bytes(_digest(key)[:4])
        with contextlib.suppress(OSError):
            fcntl.lockf(self._file, fcntl.LOCK_EX, 1, position)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, position)

    def _catch_up(self) -> None:
        try:
            descriptor = self._file.fileno()
            data = os.pread(descriptor, os.fstat(descriptor).st_size - self._read, self._read)
        except OSError:
            # The script closed every descriptor.
            return
        at = 0
        while at + _HEADER.size <= len(data):
            digest, length, checksum = _HEADER.unpack_from(data, at)
            value = data[at + _HEADER.size : at + _HEADER.size + length]
            if len(value) < length or zlib.crc32(value) != checksum:
                break
            self._entries[digest] = value
            at += _HEADER.size + length
        self._read += at


def _digest(key: str) -> bytes:
    return hashlib.blake2b(key.encode(), digest_size=16).digest()
