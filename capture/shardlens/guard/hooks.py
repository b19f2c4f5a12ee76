"""Replacements for built-in functions, planted before libraries can keep the originals."""

from __future__ import annotations

import builtins
import functools
import io
import os
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, ModuleType
from typing import Any

Function = Callable[..., Any]

_OS_FUNCTIONS = (
    *("open", "stat", "lstat", "access", "statvfs", "readlink", "listdir", "scandir"),
    *("mkdir", "rmdir", "remove", "unlink", "rename", "replace", "link", "symlink"),
    *("truncate", "mkfifo", "mknod", "chdir", "getcwd", "listxattr", "getxattr"),
    *("chmod", "lchmod", "chown", "lchown", "fchmod", "fchown", "utime", "setxattr", "removexattr"),
    *("system", "execv", "execve", "posix_spawn", "posix_spawnp"),
)
_CAPABILITIES = (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks)
# These pass calls on for others. The simulation's wrappers must not lend a script their trust.
_PLUMBING = (
    *("shardlens.patching.", "shardlens.guard.", "shardlens.tensors.", "shardlens.cuda."),
    *("shardlens.cluster.", "shardlens.script.", "shardlens.libraries.", "shardlens.record."),
    *(
        "subprocess",
        "os",
        "socket",
        "asyncio.",
        "contextlib",
        "collections.abc",
        "shutil",
        "ctypes",
    ),
)
TRUSTED = {"torch", "triton", "shardlens", "ctypes", "platform", "uuid", "multiprocessing"}
"""They start compilers and ask about the machine, which changes no result."""


class Hook:
    """Calls the original until it is redirected. Like a built-in, it never becomes a method."""

    def __init__(self, original: Function) -> None:
        functools.update_wrapper(self, original)
        self.original = original
        self.target = original

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.target(*args, **kwargs)

    def __repr__(self) -> str:
        return repr(self.original)

    def __reduce__(self) -> tuple[Any, ...]:
        return _hook_named, (self.original is real_open, self.original.__name__)


real_open = io.open


def plant() -> None:
    """Replaces `open` and the functions of `os` in all loaded modules but `posix`."""
    if isinstance(builtins.open, Hook):
        return
    originals = [real_open] + [getattr(os, name) for name in _OS_FUNCTIONS if hasattr(os, name)]
    hooks = {original: Hook(original) for original in originals}
    for capable in _CAPABILITIES:
        capable.update(hook for original, hook in hooks.items() if original in capable)
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name not in ("posix", "_io", __name__):
            for key, value in list(vars(module).items()):
                if type(value) is BuiltinFunctionType and value in hooks:
                    setattr(module, key, hooks[value])


def redirect(owner: Any, name: str, replacement: Function) -> None:
    """Sends calls of `owner.name`, if there is such a thing, to `replacement(original, ...)`."""
    original = getattr(owner, name, None)
    if isinstance(original, Hook):
        original.target = functools.partial(replacement, original.original)
    elif original is not None:

        @functools.wraps(original, updated=())
        def redirected(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, redirected)


def calling_package() -> str:
    """The top-level package whose code made the call that the guard is handling."""
    frame = sys._getframe(1)
    while frame.f_back:
        name = str(frame.f_globals.get("__name__"))
        if not any(name == p or (p.endswith(".") and name.startswith(p)) for p in _PLUMBING):
            return name.partition(".")[0]
        frame = frame.f_back
    return "__main__"


def _hook_named(builtin: bool, name: str) -> Any:
    return getattr(builtins if builtin else os, name)
