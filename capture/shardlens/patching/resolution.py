"""Looks the targets of patches up, and remembers the features that have lost one."""

from __future__ import annotations

import importlib
import importlib.machinery
import inspect
import sys
from types import ModuleType
from typing import Any, NamedTuple

from shardlens.patching.features import Feature, Target
from shardlens.patching.table import TARGETS

_awaited: dict[str, Target] = {}
_losses: dict[str, Loss] = {}


class Loss(NamedTuple):
    feature: Feature
    library: str
    """With its version."""
    causes: list[str]

    def fields(self) -> dict[str, Any]:
        """Those of a `degraded` fact."""
        name, loss, _, essential = self.feature
        message = f"shardlens does not support {name} on {self.library} ({', '.join(self.causes)})"
        return {"feature": name, "message": message, "loss": loss, "essential": essential}


def declared(name: str) -> Target | None:
    """None if the table has the target only for other versions of torch."""
    return next((target for target in TARGETS[name] if target.applies), None)


def exists(name: str) -> bool:
    """For a private name that is only read. Imports its module; a missing one is a loss."""
    target = declared(name)
    if target is None:
        return False
    try:
        return owner(target, importlib.import_module(target.module)) is not None
    except ImportError:
        report(name, "is missing")
        return False


def require(feature: Feature) -> bool:
    """Whether all of its targets exist. Those that do not are losses."""
    missing = [t for t in feature.each_target() if t.applies and not exists(t.name)]
    return not missing


def owner(target: Target, module: ModuleType) -> Any:
    """The object that holds the target's last name. None, and a loss, if the target is missing."""
    *path, name = target.path.replace("/", ".").split(".")
    found: Any = module
    for part in path:
        found = getattr(found, part, None)
    holds = _mentions if "/" in target.path else hasattr
    if found is not None and (target.is_added or holds(found, name)):
        return found
    report(target.name, "is missing")
    return None


def await_import(target: Target) -> None:
    """The target is to be patched, whenever its module is imported."""
    _awaited[target.name] = target


def report(name: str, problem: str) -> None:
    for target in TARGETS[name]:
        if target.applies:
            package = target.module.partition(".")[0]
            library = f"{package} {getattr(sys.modules.get(package), '__version__', '')}".strip()
            loss = _losses.setdefault(target.feature.name, Loss(target.feature, library, []))
            cause = f"`{target.module}.{target.path}` {problem}"
            if cause not in loss.causes:
                loss.causes.append(cause)


def losses() -> list[Loss]:
    """Of this run so far. A module that was renamed is never imported, so it is looked for."""
    gone = set(filter(_is_gone, {target.module for target in _awaited.values()}))
    for target in _awaited.values():
        if target.module in gone:
            report(target.name, "is missing")
    return list(_losses.values())


def resolve_table() -> int:
    """Looks up every target in this torch, and counts them. Then `losses` has the missing ones."""
    names = [name for name in TARGETS if name.startswith(("torch.", "torch:")) and declared(name)]
    for name in names:
        exists(name)
    return len(names)


def _mentions(function: Any, name: str) -> bool:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return code is not None and (name in code.co_names or name in code.co_consts)


def _is_gone(module: str) -> bool:
    """Whether a library's package that has been imported lacks the next part of the name."""
    package = module.rpartition(".")[0]
    if not package or module in sys.modules:
        return False
    if package not in sys.modules:
        return _is_gone(package)
    folders = list(getattr(sys.modules[package], "__path__", ()))
    # The project may have a package of its own that is called `transformers`.
    is_library = module.startswith("torch.") or any("-packages/" in path for path in folders)
    return is_library and importlib.machinery.PathFinder.find_spec(module, folders) is None
