"""Imports a substitute where the script needs a package of GPU kernels that cannot run.

An import that the script can do without stays as it is: a library that finds the package takes
other paths, for which no substitute is complete.
"""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib
import linecache
import marshal
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from shardlens.guard import bytecode
from shardlens.libraries.substitutes import hosts
from shardlens.patching.callers import WORKER_FOLDER
from shardlens.patching.imports import after_import, find_behind
from shardlens.patching.patches import Patches


class Package(NamedTuple):
    title: str
    file: str
    """Beside this one. Its `MODULES` has the contents of each module, by name."""
    kernels: tuple[str, ...]
    """The modules that hold the real one's native code."""


_FLASH_3 = Package("flash-attn 3", "flash_attn", ("flash_attn_3_cuda", "flash_attn_3"))
_APEX = Package("apex", "apex", ("amp_C",))
_PACKAGES = {
    "flash_attn": Package("flash-attn", "flash_attn", ("flash_attn_2_cuda",)),
    "flash_attn_interface": _FLASH_3,
    "flash_attn_3": _FLASH_3,
    "apex": _APEX,
    "amp_C": _APEX,
    "transformer_engine": Package(
        "Transformer Engine", "transformer_engine", ("transformer_engine",)
    ),
}
_CATCHING = {"ImportError", "ModuleNotFoundError", "Exception", "BaseException"}
_OWN_TEXT = Path(__file__).read_bytes()


def install_substitutes(patches: Patches, report: Callable[[str], None], has_gpu: bool) -> None:
    """`report` gets the title of a package, when it is first replaced."""
    finder = _Finder(report, has_gpu)
    sys.meta_path.insert(0, finder)
    hosts.adapt_transformers(patches, finder.require)
    if not has_gpu:
        hosts.adapt_deepspeed(patches, finder.tell)
        after_import("torch.nn.attention.varlen", _give_varlen_kernels)


def _give_varlen_kernels(_: ModuleType) -> None:
    from shardlens.libraries.substitutes import varlen

    varlen.register()


class _Finder:
    def __init__(self, report: Callable[[str], None], has_gpu: bool) -> None:
        self._report = report
        self._has_gpu = has_gpu
        self._told: set[str] = set()
        self._modules: dict[str, dict[str, Any]] = {}
        self._trying: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name in _PACKAGES and name not in self._modules and name not in self._trying:
            if _is_optional(sys._getframe(1)):
                return None
            if not self.require(name):
                return sys.modules[name].__spec__ if name in sys.modules else None
        return ModuleSpec(name, self, is_package=True) if name in self._modules else None  # type: ignore[arg-type]

    def require(self, name: str) -> bool:
        """Returns whether imports of the package give its substitute."""
        if name not in self._modules and not self._runs(name):
            package = _PACKAGES[name]
            file = importlib.import_module(f"{__package__}.{package.file}")
            for module, contents in file.MODULES.items():
                if _PACKAGES[module.partition(".")[0]] is package:
                    self._modules[module] = contents
                    while module := module.rpartition(".")[0]:
                        self._modules.setdefault(module, {})
            self.tell(package.title)
        return name in self._modules

    def tell(self, title: str) -> None:
        if title not in self._told:
            self._told.add(title)
            self._report(title)

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(self._modules[module.__name__], __substitute__=True)
        for name in self._modules:
            if name.rpartition(".")[0] == module.__name__:
                importlib.import_module(name)

    def _runs(self, name: str) -> bool:
        """Whether the real package can be used. If so, it has been imported."""
        if not find_behind(self, name, None, None):
            return False
        installed = (PathFinder.find_spec(kernels) for kernels in _PACKAGES[name].kernels)
        if not self._has_gpu and any(spec and _is_native(spec) for spec in installed):
            return False
        self._trying.add(name)
        try:
            with contextlib.suppress(Exception):
                return bool(importlib.import_module(name))
        finally:
            self._trying.remove(name)
        for module in [module for module in sys.modules if module.partition(".")[0] == name]:
            del sys.modules[module]
        return False


def _is_native(spec: ModuleSpec) -> bool:
    folders = spec.submodule_search_locations or ()
    files = (file for folder in folders for _, _, names in os.walk(folder) for file in names)
    return any(file.endswith(".so") for file in (*files, spec.origin or ""))


def _is_optional(frame: FrameType | None) -> bool:
    """Whether the importer only asks, or goes on without, also through the imports around it."""
    while frame:
        file, function = frame.f_code.co_filename, frame.f_code.co_name
        if function == "find_spec" and frame.f_globals.get("__name__") == "importlib.util":
            return True
        is_pythons = str(frame.f_globals.get("__name__")).startswith(("importlib", "_frozen"))
        if not is_pythons and not file.startswith(WORKER_FOLDER):
            if _goes_on_without(file, frame.f_lineno):
                return True
            if function != "<module>":
                return False
        frame = frame.f_back
    return False


def _goes_on_without(file: str, line: int) -> bool:
    """Megatron-LM asks in dozens of large files, which each rank would parse."""
    source = "".join(linecache.getlines(file))
    version = hashlib.blake2b(_OWN_TEXT + source.encode(errors="surrogatepass")).digest()
    kept = bytecode.keep(f"optional {file}", version, lambda: marshal.dumps(_guarded_lines(source)))
    return any(first <= line <= last for first, last in marshal.loads(kept))


def _guarded_lines(source: str) -> list[tuple[int, int]]:
    """The first and last line of each block that goes on after a failed import."""
    try:
        tree = ast.parse(source)
    except SyntaxError:
        return []
    return [
        (node.body[0].lineno, node.body[-1].end_lineno or 0)
        for node in ast.walk(tree)
        if isinstance(node, ast.Try | ast.With) and _survives(node)
    ]


def _survives(block: ast.Try | ast.With) -> bool:
    if isinstance(block, ast.With):
        return any(_catches(item.context_expr) for item in block.items)
    return any((not h.type or _catches(h.type)) and not _gives_up(h) for h in block.handlers)


def _catches(expression: ast.expr) -> bool:
    return any(isinstance(n, ast.Name) and n.id in _CATCHING for n in ast.walk(expression))


def _gives_up(handler: ast.ExceptHandler) -> bool:
    last = handler.body[-1]
    exits = isinstance(last, ast.Expr) and ast.unparse(last).startswith(("sys.exit(", "exit("))
    return exits or isinstance(last, ast.Raise)
