"""Calls into the C++ backend (`capture/backend/library.cpp`)."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardlens.jobs.validate.backend.program import (
    Axis,
    Check,
    Devices,
    Program,
)
from shardlens.jobs.validate.errors import Limit


class Executed(NamedTuple):
    values: list[torch.Tensor]
    measurements: list[Any]
    """Only the server reads them."""
    peak_bytes: list[int]


class Comparison(NamedTuple):
    outcome: int
    error: float
    tolerance: float
    element: list[int]
    found: float
    expected: float
    factor: float


def load(library: Path) -> None:
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        raise Limit(
            f"the backend cannot be loaded: {error.__cause__ or error}",
            f"remove {library}, and set CXX to a compiler whose C++ library this Python can load",
        ) from error


def execute(
    programs: Sequence[Program],
    checks: Sequence[Check],
    kept: Sequence[int],
    devices: Devices,
    process_groups: bool = False,
    noisy: bool = False,
) -> Executed:
    """Runs all ranks in lockstep, or one rank with `process_groups`."""
    values, measurements, peaks = _call(
        "execute", list(programs), list(checks), list(kept), devices, process_groups, noisy
    )
    return Executed(list(values), list(measurements), peaks)


def measure(
    checks: Sequence[Check], values: dict[int, torch.Tensor], devices: Devices
) -> list[Any]:
    """For probes that ranks showed elsewhere."""
    return list(_call("measure", list(checks), devices, [*values], *values.values()))


def assemble(axes: Sequence[Axis], pieces: Sequence[torch.Tensor]) -> tuple[torch.Tensor, bool]:
    """The whole, and whether its replicas agree."""
    value, replicas_agree = _call("assemble", list(axes), list(pieces))
    return value, replicas_agree


def compare(
    found: torch.Tensor,
    expected: torch.Tensor,
    epsilon: float = 0.0,
    terms: int = 1,
    disturbed: Sequence[torch.Tensor] = (),
) -> Comparison:
    return Comparison(*_call("compare", found, expected, float(epsilon), terms, list(disturbed)))


def _call(name: str, *fields: Any) -> Any:
    """Writes the message that `capture/backend/message.h` reads."""
    words: list[int] = []
    texts: dict[str, int] = {}
    tensors: list[torch.Tensor] = []

    def write(items: Sequence[Any]) -> None:
        for item in items:
            kind = type(item)
            if isinstance(item, int):
                words.append(item)
            elif kind is tuple or kind is list:
                words.append(len(item))
                if item and type(item[0]) is int:
                    words.extend(item)
                else:
                    write(item)
            elif isinstance(item, tuple):
                write(item)
            elif kind is str:
                words.append(texts.setdefault(item, len(texts)))
            elif kind is float:
                words.extend(struct.unpack("q", struct.pack("d", item)))
            elif item is None:
                words.append(-1)
            else:
                words.append(len(tensors))
                tensors.append(item)

    write(fields)
    message = torch.frombuffer(array("q", words), dtype=torch.int64)
    return getattr(torch.ops.shardlens, name).default(message, list(texts), tensors)
