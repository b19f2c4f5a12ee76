"""Linux's calls that `os` lacks."""

from __future__ import annotations

import ctypes
import os

_PR_SET_NO_NEW_PRIVS = 38
_libc = ctypes.CDLL(None, use_errno=True)


def call(function: str, *arguments: object) -> int:
    """Calls a function of libc. Raises `OSError` where that sets `errno`."""
    words = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result = int(getattr(_libc, function)(*words))
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{function}: {os.strerror(number)}")
    return result


def forgo_new_privileges() -> None:
    """The kernel asks this of a process that restricts what it starts."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
