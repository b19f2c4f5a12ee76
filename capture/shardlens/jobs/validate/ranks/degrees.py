"""Sets the degrees of parallelism to 1: in a script's arguments, its code and its JSON files."""

from __future__ import annotations

import ast
import re
from typing import Any

from shardlens.patching.patches import Function, Patches

_DEGREE = re.compile(
    r"""(?:.*[-+.])?(?:
        (?:tensor|pipeline|context|sequence|expert|data|model)[-_](?:\w+[-_])?parallel[-\w]*
            [-_](?:size|degree)
        | (?:[tpcsed]p)(?:[-_](?:size|degree))?
    )""",
    re.VERBOSE,
)


def for_one_rank(args: list[str]) -> list[str]:
    """Sets each to 1, in `--tp 4`, `--tp=4` and Hydra's `trainer.tp=4`."""
    changed = []
    for before, argument in zip(["", *args], args, strict=False):
        name, equals, value = argument.rpartition("=")
        option = name if equals else before if before.startswith("-") else ""
        is_degree = value.isdecimal() and int(value) > 1 and _DEGREE.fullmatch(option)
        changed.append(f"{name}{equals}1" if is_degree else argument)
    return changed


def rewrite_keywords(tree: ast.Module) -> None:
    """As in `Config(tensor_parallel_degree=4)`."""
    for node in ast.walk(tree):
        match node:
            case ast.keyword(name, ast.Constant(value) as literal) if _is_degree(name, value):
                literal.value = 1


def rewrite_json(patches: Patches) -> None:
    def rewrite(value: Any) -> Any:
        for key, item in value.items() if isinstance(value, dict) else ():
            value[key] = 1 if _is_degree(key, item) else rewrite(item)
        return value

    def load(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return rewrite(original(*args, **kwargs))

    patches.wrap("json:load", load)


def _is_degree(name: Any, value: Any) -> bool:
    """Here a bare `ep` or `sp` may be anything."""
    is_named = isinstance(name, str) and "_" in name and _DEGREE.fullmatch(name)
    return bool(is_named) and type(value) is int and value > 1
