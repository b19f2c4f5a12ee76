"""Keeps a script going when a program that it starts may not write.

Under Landlock the program runs, and a failure that reports a refusal is passed off as success.
Without Landlock nothing could stop its writes, so `true` runs in its place.
"""

from __future__ import annotations

import errno
import inspect
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import IO, Any

from shardlens.guard.divergence import diverge
from shardlens.guard.files import Files
from shardlens.guard.hooks import TRUSTED, Function, calling_package, redirect
from shardlens.guard.journal import Notes

EXEC_REFUSAL = "shardlens cannot follow a script that replaces itself with another program"
_NOTHING = ["/bin/sh", "-c", "true"]
_REFUSALS = (
    "permission denied",
    "operation not permitted",
    "read-only file system",
    "value too large",
)


def install(files: Files, notes: Notes, confined: bool, is_rank: Callable[[], bool]) -> None:
    """`is_rank` tells the rank's own process from those that it has forked."""
    signature = inspect.signature(subprocess.Popen.__init__)

    def start(original: Function, /, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        options = call.arguments
        if calling_package() not in TRUSTED:
            diverge()
            notes.add("untracked")
            command = _spell(options["args"])
            if confined:
                options["self"]._shardlens = _Watch(command, options, notes)
            else:
                notes.add("subprocess", command)
                options.update(args=_NOTHING, shell=False, executable=None)
        if options.get("cwd") is not None:
            options["cwd"] = files.for_reading(options["cwd"], "found")
        original(*call.args, **call.kwargs)

    def wait(original: Function, process: Any, /, *args: Any, **kwargs: Any) -> int | None:
        if original(process, *args, **kwargs) is not None and hasattr(process, "_shardlens"):
            process._shardlens.judge(process)
            files.other_ranks.publish_native_changes()
        return process.returncode

    def communicate(original: Function, process: Any, /, *args: Any, **kwargs: Any) -> Any:
        output, errors = original(process, *args, **kwargs)
        if hasattr(process, "_shardlens"):
            process._shardlens.judge(process, output if errors is None else errors)
        return output, errors

    def system(_: Function, /, command: Any) -> int:
        code = subprocess.call(command, shell=True)
        return code << 8 if code >= 0 else -code

    def replace(original: Function, /, path: Any, arguments: Any, *args: Any, **kwargs: Any) -> Any:
        if is_rank() and original.__name__.startswith("exec"):
            raise OSError(errno.EPERM, EXEC_REFUSAL)
        if calling_package() not in TRUSTED:
            diverge()
            notes.add("untracked")
            if not confined and list(arguments) != _NOTHING:
                notes.add("subprocess", _spell(arguments))
                path, arguments = _NOTHING[0], _NOTHING
        return original(path, arguments, *args, **kwargs)

    redirect(subprocess.Popen, "__init__", start)
    redirect(subprocess.Popen, "wait", wait)
    redirect(subprocess.Popen, "poll", wait)
    redirect(subprocess.Popen, "communicate", communicate)
    redirect(os, "system", system)
    for name in ("execv", "execve", "posix_spawn", "posix_spawnp"):
        redirect(os, name, replace)


class _Watch:
    """Reads a program's complaints, which it collects in a file when the script does not."""

    def __init__(self, command: str, options: dict[str, Any], notes: Notes) -> None:
        self._command = command
        self._notes = notes
        self._file: IO[bytes] | None = None
        stream = options.get("stderr")
        if stream == subprocess.STDOUT:
            stream = options.get("stdout")
        self._echo = stream is None
        if stream in (None, subprocess.DEVNULL):
            self._file = options["stderr"] = tempfile.TemporaryFile()  # noqa: SIM115

    def judge(self, process: Any, complaints: str | bytes | None = None) -> None:
        text = os.fsdecode(complaints or "")
        if self._file:
            with self._file as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - (64 << 10)))
                text = file.read().decode(errors="replace")
            self._file = None
            if self._echo:
                sys.stderr.write(text)
        if any(refusal in text.lower() for refusal in _REFUSALS):
            self._notes.add("subprocess", self._command)
            process.returncode = min(process.returncode, 0)


def _spell(command: Any) -> str:
    if isinstance(command, str | bytes | os.PathLike):
        return os.fsdecode(command)
    return shlex.join(map(os.fsdecode, command))
