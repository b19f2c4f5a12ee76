"""Finds the custom operators that communicate. Their bodies are recorded in their place."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator
from types import CodeType, ModuleType
from typing import Any

_COLLECTIVE = re.compile(r"all_reduce|all_gather|reduce_scatter|all_to_all|batch_isend|broadcast$")
_DEEPEST_CALL = 3


def communicating_body(qualified_name: str) -> Callable[..., Any] | None:
    """It has to be told from the source, since the body of a large operator never runs."""
    namespace, _, name = qualified_name.partition("::")
    if namespace == "symm_mem":
        # torch keeps an unfused twin of each of its overlapped products.
        module = sys.modules.get("torch.distributed._symmetric_memory")
        return getattr(module, f"_{name}_fallback", None)
    defined = getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {})
    operator = defined.get(qualified_name)
    kernels = getattr(operator, "_backend_fns", {})
    communicates = _communicates(getattr(operator, "_init_fn", None), _DEEPEST_CALL)
    return kernels.get("cuda") or kernels.get(None) if communicates else None


def _communicates(function: Any, depth: int) -> bool:
    function = inspect.unwrap(function)
    if not inspect.isfunction(function) or function.__module__.partition(".")[0] == "torch":
        return False
    names = set(_names_in(function.__code__))
    if any(map(_COLLECTIVE.match, names)):
        return True
    known = [function.__globals__.get(name) for name in names]
    known += [vars(m).get(name) for m in known if type(m) is ModuleType for name in names]
    called = filter(inspect.isfunction, known)
    return depth > 0 and any(_communicates(each, depth - 1) for each in called)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
