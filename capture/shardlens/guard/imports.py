"""Watches imports, which bypass `os`: for what they depend on, and for modules in the overlay."""

from __future__ import annotations

import glob
import os
import posix
import site
import sys
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any

from shardlens.guard.journal import Notes
from shardlens.guard.overlay import Overlay
from shardlens.guard.unwatched import MARK, exists, names_in

Adapters = Mapping[str, Callable[[ModuleType], None]]
"""By module name, what to change in a module once it has been imported."""

_INSTALLED = ("/site-packages", "/dist-packages")
_STANDARD = os.path.dirname(os.__file__)
# The standard library, its archive and the worker, which change only with their program.
_FIXED = (
    _STANDARD,
    _STANDARD.replace("python3.", "python3"),
    os.path.dirname(os.path.dirname(__file__)),
)


def install(overlay: Overlay, notes: Notes, adapters: Adapters) -> None:
    for name, adapt in adapters.items():
        if name in sys.modules:
            adapt(sys.modules[name])
    _hide_searches()
    sys.meta_path.insert(0, _Watcher(overlay, notes, adapters))
    sys.meta_path.append(_OverlayFinder(overlay))


def is_library(path: str) -> bool:
    """Whether a path belongs to Python, to an installed package or to the worker."""
    return path.startswith(_FIXED) or any(part in path for part in _INSTALLED)


def library_files() -> list[str]:
    """The files of the loaded modules, and the folders that change when a package is installed."""
    files = [
        path
        for path in module_files(list(sys.modules.values()))
        if not path.startswith(_FIXED) or "/site-packages/" in path
    ]
    folders = dict.fromkeys([*package_folders(), site.getusersitepackages()])
    # An editable install changes only these, and a link may come to name another interpreter.
    paths = [path for f in folders for path in glob.glob(f"{glob.escape(f)}/*.pth")]
    return [sys.executable, *folders, *paths, *files]


def package_folders() -> list[str]:
    return [folder for folder in sys.path if folder.endswith(_INSTALLED)]


def note_shadows(notes: Notes, folders: Sequence[str]) -> None:
    """A new file in one of these would take the place of a module that is imported already."""
    names = {name.partition(".")[0] for name in sys.modules} - set(sys.builtin_module_names)
    for folder in folders:
        for name in names:
            if not name.startswith("_") and not exists(path := f"{folder}/{name}.py"):
                notes.add_input("missing", path)


def module_files(modules: Sequence[object]) -> list[str]:
    # Some modules answer any attribute, and import more when they are asked.
    spaces = (object.__getattribute__(m, "__dict__") for m in modules if isinstance(m, ModuleType))
    paths = (space.get("__file__") for space in spaces)
    return [path for path in paths if isinstance(path, str) and path.startswith("/")]


def _hide_searches() -> None:
    """Imports list whole folders, which most edits change. `_Watcher` notes what they look for."""

    def absolute(path: Any) -> str:
        name = os.fsdecode(path)
        return name if name.startswith("/") else f"{posix.getcwd()}/{name}"

    calls = SimpleNamespace(**vars(posix))
    calls.stat = lambda path: posix.stat(absolute(path), dir_fd=MARK)
    calls.listdir = lambda path: names_in(absolute(path))
    sys.modules["importlib._bootstrap_external"]._os = calls  # type: ignore[attr-defined]


class _Watcher:
    """Notes where a new file would change what an import finds, and adapts some libraries."""

    def __init__(self, overlay: Overlay, notes: Notes, adapters: Adapters) -> None:
        self._mounts = overlay.mounts
        self._notes = notes
        self._adapters = adapters

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        stem = name.rpartition(".")[2]
        for folder in map(os.path.abspath, sys.path if path is None else path):
            if not is_library(folder):
                for ending in ("", ".py", "/__init__.py", EXTENSION_SUFFIXES[0]):
                    candidate = f"{folder}/{stem}{ending}"
                    existed = self._mounts.existed(candidate)
                    self._notes.add_input("found" if existed else "missing", candidate)
        return self._adapting(name, path, target) if name in self._adapters else None

    def _adapting(self, name: str, path: Any, target: Any) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target)
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._adapters[name](module)

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


class _OverlayFinder:
    """The last resort: a module that the script has just written."""

    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if not self._overlay.refresh():
            return None
        folders = [
            self._overlay.upper(self._overlay.resolve(os.path.abspath(folder)))
            for folder in (sys.path if path is None else path)
        ]
        for folder in folders:
            sys.path_importer_cache.pop(folder, None)
        return PathFinder.find_spec(name, folders, target)
