"""Looks the targets of patches up, and remembers the features that have lost one."""

from __future__ import annotations

import importlib
import importlib.machinery
import sys
from types import ModuleType
from typing import Any, NamedTuple

import torch

from shardlens.patching.features import Feature, Target
from shardlens.patching.table import TARGETS

_expected: dict[str, Target] = {}
_losses: dict[str, Loss] = {}


class Loss(NamedTuple):
    feature: Feature
    cause: str

    def message(self) -> str:
        version = torch.__version__
        return f"shardlens does not support {self.feature.name} on torch {version} ({self.cause})"


def owner(target: Target, module: ModuleType) -> Any:
    """The object that holds the target's last name. None, and a loss, if the target is missing."""
    *path, name = target.path.split(".")
    found: Any = module
    for part in path:
        found = getattr(found, part, None)
    if found is not None and (target.is_added or hasattr(found, name)):
        return found
    report(target.name, "is missing")
    return None


def expect(target: Target) -> None:
    """The target is to be patched, whenever its module is imported."""
    _expected[target.module] = target


def report(target: str, problem: str) -> None:
    for declared in TARGETS[target]:
        cause = f"`{declared.module}.{declared.path}` {problem}"
        _losses.setdefault(declared.feature.name, Loss(declared.feature, cause))


def losses() -> list[Loss]:
    """Of this run so far. A module that was renamed is never imported, so it is looked for."""
    for module, target in _expected.items():
        if module not in sys.modules and _is_gone(module):
            report(target.name, "is missing")
    return list(_losses.values())


def resolve_table() -> list[Loss]:
    """Imports all of torch's modules that have a target. Other libraries may not be installed."""
    for target, *_ in TARGETS.values():
        if target.applies and target.module.partition(".")[0] == "torch":
            try:
                owner(target, importlib.import_module(target.module))
            except ImportError:
                report(target.name, "is missing")
    return list(_losses.values())


def _is_gone(module: str) -> bool:
    """Whether a package that has been imported lacks the next part of the name."""
    package = module.rpartition(".")[0]
    if not package:
        return False
    if package not in sys.modules:
        return _is_gone(package)
    folders = getattr(sys.modules[package], "__path__", [])
    return importlib.machinery.PathFinder.find_spec(module, folders) is None
