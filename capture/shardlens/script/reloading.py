"""Takes the user's modules out of a process, so that they can be imported again."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch.distributed as dist

from shardlens.script.instrument import REACH, SEE
from shardlens.script.user_code import UserCode

_unloaded: list[ModuleType] = []
"""They are kept, so that none of their finalizers runs."""


def is_possible() -> bool:
    """A fork would lose the other threads, and the script would join the cluster twice."""
    return threading.active_count() == 1 and not dist.is_initialized()


def unload(code: UserCode, on_old_code: Callable[[], NoReturn]) -> None:
    """`on_old_code` is called if a library has kept one of their functions, and runs it."""
    for name, module in list(sys.modules.items()):
        attributes = _attributes_of(module)
        if isinstance(file := attributes.get("__file__"), str) and code.path_of(file):
            _unloaded.append(sys.modules.pop(name))
            # Instrumented code finds these before the builtins.
            attributes.update(dict.fromkeys((REACH, SEE), lambda *_: on_old_code()))
            # A package without a file stays.
            package, _, own = name.rpartition(".")
            _attributes_of(sys.modules.get(package)).pop(own, None)


def _attributes_of(module: object) -> dict[str, Any]:
    """To ask a lazy module itself would load it."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}
