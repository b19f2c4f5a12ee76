"""Tells the user's files from libraries, and loads them as they stand in the editor."""

from __future__ import annotations

import contextlib
import functools
import importlib.machinery
import importlib.util
import linecache
import os
import sys
from collections.abc import Callable, Sequence
from types import CodeType, ModuleType

from shardlens import guard
from shardlens.guard import unwatched
from shardlens.patching.callers import TORCH_FOLDER, WORKER_FOLDER
from shardlens.patching.imports import find_behind
from shardlens.request import Request
from shardlens.script.instrumenter import Instrumenter

_INSTALLED = {"site-packages", "dist-packages"}


class UserCode:
    """The user's code is what lies under the roots, beside the script or in the target's package.

    Installed libraries never are, even when their environment lies under a root.
    """

    def __init__(self, request: Request) -> None:
        folders = list(request.roots)
        if request.script:
            folders.append(os.path.dirname(os.path.realpath(request.script)))
        self._roots = [_as_prefix(folder) for folder in folders or [request.cwd]]
        self._libraries = (TORCH_FOLDER, WORKER_FOLDER, _as_prefix(os.path.dirname(os.__file__)))
        self._buffers = _by_real_path(request.buffers)
        self._paths: dict[str, str | None] = {}
        self._texts: dict[str, str] = {}
        self._undecodable: dict[str, bytes] = {}
        self.instrumenter: Instrumenter | None = None
        self.library_loops = request.library_loops
        self.on_load: Callable[[str], object] | None = None

    def add_root(self, folder: str) -> None:
        self._roots.append(_as_prefix(folder))
        self._paths.clear()

    def path_of(self, filename: str) -> str | None:
        """The real path of a code object's file, or None if it is not the user's."""
        try:
            return self._paths[filename]
        except KeyError:
            path = os.path.realpath(filename)
            owned = self._owns(path) and (path in self._buffers or os.path.isfile(path))
            self._paths[filename] = path if owned else None
            return self._paths[filename]

    def text_of(self, path: str) -> str:
        """The text of a file as it first was in this run."""
        if path not in self._texts:
            text = self._buffers.get(path)
            if text is None:
                with open(path, "rb") as file:
                    text = self._decode(path, file.read())
            self._texts[path] = text.removeprefix("\ufeff")
        return self._texts[path]

    def compile(self, filename: str) -> CodeType:
        path = os.path.realpath(filename)
        text = self.text_of(path)
        if self.on_load:
            self.on_load(path)
        if path in self._buffers:
            _show_to_inspect(filename, text)
        _refuse_null_bytes(filename, text)
        # Python overlooks bad bytes in a comment, and knows the line of the others.
        source = self._undecodable.get(path, text)
        # Python compiles deeper nesting from text than from a tree. Such a file runs as it is.
        with contextlib.suppress(RecursionError):
            if self.instrumenter:
                return self.instrumenter.compile(source, filename, path)
        return compile(source, filename, "exec", dont_inherit=True)

    def take_buffers(self, buffers: dict[str, str]) -> list[tuple[str, str, str]]:
        """For a resumed run. Returns the path, old and new text of each file that differs."""
        self._buffers = _by_real_path(buffers)
        texts = ((path, text.removeprefix("\ufeff")) for path, text in self._buffers.items())
        return [(p, self._texts[p], new) for p, new in texts if self._texts.get(p, new) != new]

    def replace_text(self, path: str, text: str) -> None:
        self._texts[path] = text
        self._undecodable.pop(path, None)

    def append_text(self, path: str, text: str) -> int:
        """Returns how many lines precede it."""
        offset = self._texts[path].count("\n") + 1
        self._texts[path] += "\n" + text
        _show_to_inspect(path, self._texts[path])
        return offset

    def truncate_text(self, path: str, lines: int) -> None:
        """Undoes `append_text`."""
        self._texts[path] = "\n".join(self._texts[path].split("\n")[:lines])
        _show_to_inspect(path, self._texts[path])

    def compile_excerpt(self, text: str, filename: str) -> CodeType:
        assert self.instrumenter
        return self.instrumenter.compile(text, filename, os.path.realpath(filename), keep=False)

    def compile_library(self, filename: str) -> CodeType:
        """For an installed file that holds a training loop."""
        with open(filename, "rb") as file:
            source = file.read()
        if self.instrumenter:
            return self.instrumenter.compile(source, filename, filename, only_loops=True)
        return compile(source, filename, "exec", dont_inherit=True)

    def is_installed(self, filename: str) -> bool:
        """Whether it is a file of a library other than torch and Python's own."""
        is_pythons = filename.startswith(self._libraries) and "-packages/" not in filename
        is_ours = filename.startswith((TORCH_FOLDER, WORKER_FOLDER))
        return filename.endswith(".py") and not (is_pythons or is_ours or self.path_of(filename))

    def intercept_imports(self) -> None:
        sys.meta_path.insert(0, _Finder(self))

    def _decode(self, path: str, data: bytes) -> str:
        try:
            return importlib.util.decode_source(data)
        except (SyntaxError, UnicodeError):
            self._undecodable[path] = data
            return b"\n".join(data.splitlines()).decode(errors="replace")

    def _owns(self, path: str) -> bool:
        return not path.startswith(self._libraries) and any(
            path.startswith(root) and not _is_installed(os.path.dirname(path), root)
            for root in self._roots
        )


class _Finder:
    """Lets the other finders locate a module, and takes over loading when it is the user's."""

    def __init__(self, code: UserCode) -> None:
        self._code = code

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = find_behind(self, name, path, target)
        is_native = spec and isinstance(spec.loader, importlib.machinery.ExtensionFileLoader)
        if is_native and spec and self._code.path_of(spec.origin or ""):
            guard.diverge()  # It may read its rank where no hook sees it.
        if spec and spec.origin and type(spec.loader) is importlib.machinery.SourceFileLoader:
            if self._code.path_of(spec.origin):
                spec.loader = _Loader(name, spec.origin, self._code.compile)
            elif spec.origin in self._code.library_loops:
                spec.loader = _Loader(name, spec.origin, self._code.compile_library)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    """Neither reads nor writes cached bytecode."""

    def __init__(self, name: str, path: str, compile_file: Callable[[str], CodeType]) -> None:
        super().__init__(name, path)
        self._compile_file = compile_file

    def get_code(self, fullname: str) -> CodeType:
        return self._compile_file(self.path)


@functools.cache
def _is_installed(folder: str, root: str) -> bool:
    """Whether pip has installed into the folder, or into one between it and the root."""
    if len(folder) < len(root) or folder == os.sep:
        return False
    names: list[str] = []
    with contextlib.suppress(OSError):
        names = unwatched.names_in(folder)
    is_site = os.path.basename(folder) in _INSTALLED or any(n.endswith(".dist-info") for n in names)
    return is_site or _is_installed(os.path.dirname(folder), root)


def _by_real_path(buffers: dict[str, str]) -> dict[str, str]:
    return {os.path.realpath(path): text for path, text in buffers.items()}


def _as_prefix(folder: str) -> str:
    return os.path.join(os.path.realpath(folder), "")


def _refuse_null_bytes(filename: str, text: str) -> None:
    """Python's own error has no place, and does not tell of the usual cause."""
    before, found, _ = text.partition("\0")
    if found:
        line = before.count("\n") + 1
        cause = "is saved as UTF-16; save it as UTF-8" if len(before) < 4 else "has a null byte"
        raise SyntaxError(f"the file {cause}", (filename, line, 1, None))


def _show_to_inspect(filename: str, text: str) -> None:
    """Tracebacks, Dynamo and Triton read source through linecache, which would read the disk."""
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
