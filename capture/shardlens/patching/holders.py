"""Knows which of torch's modules hold a function under a name, so that a patch can reach them all.

A run that searched every module for each patch would copy thousands of the worker's pages.
"""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from types import ModuleType


class Holders:
    def __init__(self) -> None:
        self._known: set[str] = set()
        self._modules: defaultdict[str, list[ModuleType]] = defaultdict(list)

    def of(self, name: str) -> list[ModuleType]:
        self.catch_up()
        return self._modules[name]

    def catch_up(self) -> None:
        """Indexes the modules imported since the last call. An import ends by moving one last."""
        new = list(itertools.takewhile(lambda name: name not in self._known, reversed(sys.modules)))
        for module_name in new:
            module = sys.modules[module_name]
            if module_name.startswith("torch.") and isinstance(module, ModuleType):
                for name, value in vars(module).items():
                    if callable(value):
                        self._modules[name].append(module)
            if not getattr(getattr(module, "__spec__", None), "_initializing", False):
                self._known.add(module_name)


holders = Holders()
