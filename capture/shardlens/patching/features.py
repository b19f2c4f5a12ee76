"""How a patch is declared: its target, the versions of torch that have it, and what it is for."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from shardlens.patching.versions import TORCH_VERSION

_ENTRY = re.compile(r"(\+?)([\w.]+(?:/\w+)?)(?:>=(\d+)\.(\d+))?(?:<(\d+)\.(\d+))?")


class Feature(NamedTuple):
    """Something that shardlens does by patching.

    `targets` gives, for a module, the attributes in it, with spaces between them:

        Class.method      must exist
        name>=2.11<2.15   exists only in these versions of torch; either bound may be left out
        +Class.method     is added or replaced, so only `Class` must exist
        function/name     an attribute of instances, so the function's code must mention it
    """

    name: str
    """Fits into "shardlens does not support ... on torch 2.17"."""
    loss: str
    """What the user loses without it, as a clause."""
    targets: dict[str, str]
    essential: bool = False
    """No finding can be trusted without it, so a run that lacks it is not complete."""

    def each_target(self) -> Iterator[Target]:
        for module, entries in self.targets.items():
            for entry in entries.split():
                match = _ENTRY.fullmatch(entry)
                assert match, entry
                added, path, *bounds = match.groups()
                since, before = (tuple(int(n) for n in bounds[i : i + 2] if n) for i in (0, 2))
                applies = since <= TORCH_VERSION and (not before or before > TORCH_VERSION)
                yield Target(module, path, bool(added), applies, self)


class Target(NamedTuple):
    module: str
    path: str
    is_added: bool
    applies: bool
    """To the running torch."""
    feature: Feature

    @property
    def name(self) -> str:
        """As `Patches` takes it."""
        return f"{self.module}:{self.path}"
