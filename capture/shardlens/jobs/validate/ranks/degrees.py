"""Finds the degrees of parallelism among a script's arguments."""

from __future__ import annotations

import re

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
