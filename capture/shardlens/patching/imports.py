"""Adapts a library once the script imports it, so that a run pays only for what it uses."""

from __future__ import annotations

import importlib.machinery
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

Adapter = Callable[[ModuleType], None]


def after_import(name: str, adapt: Adapter) -> None:
    """Calls `adapt` when the module has run, before whoever imports it goes on."""
    if name in sys.modules:
        adapt(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.adapters[name].append(adapt)


class _Finder:
    """A finder that finds nothing itself."""

    def __init__(self) -> None:
        self.adapters: dict[str, list[Adapter]] = defaultdict(list)

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name not in self.adapters:
            return None
        spec = find_behind(self, name, path, target)
        if spec and spec.loader:
            spec.loader = _AdaptingLoader(spec.loader, self.adapters[name])  # type: ignore[assignment]
        return spec


_finder = _Finder()


def find_behind(
    finder: Any, name: str, path: Sequence[str] | None, target: ModuleType | None
) -> importlib.machinery.ModuleSpec | None:
    """Asks the finders that come after this one."""
    finders = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    found = (f.find_spec(name, path, target) for f in finders if hasattr(f, "find_spec"))
    return next(filter(None, found), None)


class _AdaptingLoader:
    def __init__(self, loader: Any, adapters: list[Adapter]) -> None:
        self._loader = loader
        self._adapters = adapters

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for adapt in self._adapters:
            adapt(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)
