"""A dictionary that the worker's children fill for each other."""

from __future__ import annotations

import hashlib
import os
import struct
import tempfile
import zlib

_HEADER = struct.Struct("16sII")  # The key's digest, then the value's length and checksum.


class SharedLog:
    """An unnamed file that forks inherit and append to. It stops growing at `limit` bytes.

    There is no lock, which a killed run could leave held: an entry is one atomic append.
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
