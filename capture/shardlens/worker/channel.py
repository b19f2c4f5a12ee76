"""Messages as lines of JSON on a descriptor."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from typing import Any

PROTOCOL = 1

_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False, check_circular=False).encode


def send_message(descriptor: int, kind: str, **fields: Any) -> None:
    write_all(descriptor, encode({"type": kind, **fields}) + b"\n")


def encode(value: Any) -> bytes:
    return _encode(value).encode(errors="replace")


def write_all(descriptor: int, data: bytes) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.write(descriptor, rest) :]


def flush_output() -> None:
    """The script may have put anything in the place of these."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class Lines:
    """Holds bytes back until their line is whole."""

    def __init__(self) -> None:
        self._pending = bytearray()

    def add(self, data: bytes) -> bytes:
        """Returns the lines that `data` completes, with their line breaks."""
        last, separator, rest = data.rpartition(b"\n")
        if not separator:
            self._pending += data
            return b""
        whole = b"".join((self._pending, last, separator))
        self._pending = bytearray(rest)
        return whole
