"""Has Linux stop a process at each call on a file, until the supervisor has answered it."""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import os
import platform
import posix
import re
import struct
from typing import NamedTuple

from shardlens.guard.system_calls import call, forgo_new_privileges
from shardlens.guard.unwatched import MARK


class Signature(NamedTuple):
    kind: str
    """`open`, `look`, `create`, `remove`, `truncate`, `move`, `link`, `attribute` or `unknown`."""
    paths: tuple[tuple[int | None, int | None], ...]
    """For each, the positions of the descriptor that it starts from, and of its text."""
    flags: int | None = None


_PLAIN, _AT, _OPEN_FILE = ((None, 0),), ((0, 1),), ((0, None),)
_TWO, _TWO_AT = ((None, 0), (None, 1)), ((0, 1), (2, 3))
# With the calls' numbers on x86-64 and on AArch64.
_TABLE: tuple[tuple[Signature, list[int], list[int]], ...] = (
    (Signature("open", _PLAIN, 1), [2], []),
    (Signature("open", _AT, 2), [257], [56]),
    (Signature("open", _PLAIN), [85], []),  # creat
    (Signature("open_by_struct", _AT, 2), [437], [437]),
    (Signature("look", _PLAIN), [4, 6, 21, 89], []),  # stat, lstat, access, readlink
    (Signature("look", _AT), [267, 269, 439], [78, 48, 439]),  # readlinkat, faccessat
    (Signature("look", _AT, 3), [262], [79]),  # fstatat
    (Signature("look", _AT, 2), [332], [291]),  # statx
    (Signature("create", _PLAIN), [83, 133], []),  # mkdir, mknod
    (Signature("create", _AT), [258, 259], [34, 33]),
    (Signature("create", ((None, 1),)), [88], []),  # symlink
    (Signature("create", ((1, 2),)), [266], [36]),
    (Signature("remove", _PLAIN), [84, 87], []),  # rmdir, unlink
    (Signature("remove", _AT), [263], [35]),
    (Signature("truncate", _PLAIN), [76], [45]),
    (Signature("move", _TWO), [82], []),
    (Signature("move", _TWO_AT), [264, 316], [38, 276]),
    (Signature("link", _TWO), [86], []),
    (Signature("link", _TWO_AT), [265], [37]),
    # chmod, chown, utime, setxattr and removexattr, in all their forms.
    (Signature("attribute", _PLAIN), [90, 92, 94, 132, 235, 188, 189, 197, 198], [5, 6, 14, 15]),
    (Signature("attribute", _AT), [260, 261, 268, 280, 452, 463, 466], [54, 53, 88, 452, 463, 466]),
    (Signature("attribute", _OPEN_FILE), [91, 93, 190, 199], [52, 55, 7, 16]),
    (Signature("unknown", ()), [425], [425]),  # io_uring_setup
)
_IS_ARM = platform.machine() == "aarch64"
_ARCHITECTURE, _SECCOMP = (0xC00000B7, 277) if _IS_ARM else (0xC000003E, 317)
_SIGNATURES = {number: each for each, x86, arm in _TABLE for number in (arm if _IS_ARM else x86)}

_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_ALLOW, _NOTIFY = 0x7FFF0000, 0x7FC00000
_SET_FILTER, _KEEP_SPECULATION, _NEW_LISTENER = 1, 4, 8
_RECEIVE, _SEND, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082104
_CONTINUE, _WAKE_ON_THIS_CORE = 1, 1
_AT_FDCWD, _AT_EMPTY_PATH = -100, 0x1000
_NOTIFICATION = struct.Struct("=QIIiIQ6Q")
_OLDEST_LINUX = (5, 8)


def watch(looks: bool) -> int:
    """Returns the descriptor for `receive`. Without `looks`, `stat` and the like pass unseen."""
    release = tuple(map(int, re.findall(r"\d+", platform.release())[:2]))
    if platform.machine() not in ("x86_64", "aarch64") or release < _OLDEST_LINUX:
        raise OSError("it needs Linux 5.8 on x86-64 or AArch64")
    allow = (_RETURN, 0, 0, _ALLOW)
    program = [(_LOAD, 0, 0, 4), (_IF_EQUAL, 1, 0, _ARCHITECTURE), allow, (_LOAD, 0, 0, 0)]
    for number, signature in _SIGNATURES.items():
        if looks or signature.kind != "look":
            steps = []
            for test, position, value in _exemptions(signature):
                steps += [(_LOAD, 0, 0, 16 + 8 * position), (test, 0, 1, value), allow]
            program += [(_IF_EQUAL, 0, len(steps) + 1, number), *steps, (_RETURN, 0, 0, _NOTIFY)]
    program.append(allow)
    code = ctypes.create_string_buffer(b"".join(struct.pack("=HBBI", *step) for step in program))
    forgo_new_privileges()
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    listener = call("syscall", _SECCOMP, _SET_FILTER, _KEEP_SPECULATION | _NEW_LISTENER, header)
    with contextlib.suppress(OSError):  # Since Linux 6.6.
        fcntl.ioctl(listener, _SET_FLAGS, _WAKE_ON_THIS_CORE)
    return listener


def _exemptions(signature: Signature) -> list[tuple[int, int, int]]:
    """The guard's own calls, and `fstat`, which libc spells as a look at an empty path."""
    found = []
    if signature.paths and (folder := signature.paths[0][0]) is not None:
        found.append((_IF_EQUAL, folder, MARK & 0xFFFFFFFF))
    if signature.kind == "look" and signature.flags is not None:
        found.append((_IF_ANY_BIT, signature.flags, _AT_EMPTY_PATH))
    return found


class Call(NamedTuple):
    id: int
    pid: int
    kind: str
    """`unknown` too if its arguments cannot be read."""
    paths: list[str]
    """Absolute, or the name of what has no path, such as a pipe."""
    flags: int
    """Of an `open`."""


def receive(listener: int) -> Call | None:
    """None if the caller has been killed since."""
    data = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, data)
    except OSError:
        return None
    identity, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(data)
    kind, places, position = _SIGNATURES[number]
    flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC if position is None else arguments[position]
    try:
        paths = [_path(pid, arguments, *place) for place in places]
        if kind == "open_by_struct":
            kind, flags = "open", int.from_bytes(_read(pid, flags)[:8], "little")
    except (OSError, OverflowError):
        return Call(identity, pid, "unknown", [], 0)
    return Call(identity, pid, kind, paths, flags)


def answer(listener: int, stopped: Call, error: int | None) -> None:
    """With None the call goes on. Otherwise it is not made, and returns this, 0 being success."""
    reply = struct.pack("=QqiI", stopped.id, 0, -(error or 0), _CONTINUE if error is None else 0)
    with contextlib.suppress(OSError):
        fcntl.ioctl(listener, _SEND, reply)


def _path(pid: int, arguments: list[int], folder: int | None, text: int | None) -> str:
    address = 0 if text is None else arguments[text]
    name = os.fsdecode(_read(pid, address).partition(b"\0")[0]) if address else ""
    if name.startswith("/"):
        return name.replace("/proc/self/", f"/proc/{pid}/", 1)
    descriptor = _AT_FDCWD if folder is None else ctypes.c_int(arguments[folder]).value
    base = posix.readlink(f"/proc/{pid}/{'cwd' if descriptor == _AT_FDCWD else f'fd/{descriptor}'}")
    return base if name in ("", ".") else os.path.join(base, name.removeprefix("./"))


def _read(pid: int, address: int) -> bytes:
    memory = posix.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        return posix.pread(memory, 4096, address)
    finally:
        posix.close(memory)
