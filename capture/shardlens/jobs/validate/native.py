"""Calls into the C++ backend (`capture/backend/library.cpp`)."""

from __future__ import annotations

import struct
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardlens.jobs.validate.errors import Limit
from shardlens.jobs.validate.program import (
    Axis,
    Check,
    Collective,
    Comparison,
    Devices,
    Party,
    Probe,
    Program,
    UnequalReplicas,
    Verdict,
)

Values = dict[Probe, torch.Tensor]


class Executed(NamedTuple):
    values: Values
    verdicts: list[Verdict]
    peak_bytes: list[int]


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
    kept: Sequence[Probe],
    devices: Devices,
    process_groups: bool = False,
    noisy: bool = False,
) -> Executed:
    """Runs all ranks in lockstep, or one rank with `process_groups`."""
    values, verdicts, peaks = _call(
        "execute", list(programs), list(checks), list(kept), devices, process_groups, noisy
    )
    return Executed(dict(zip(kept, values, strict=True)), list(map(_verdict, verdicts)), peaks)


def judge(checks: Sequence[Check], values: Values, devices: Devices) -> list[Verdict]:
    """Applies the first two oracles to values that ranks showed elsewhere."""
    return list(map(_verdict, _call("judge", list(checks), devices, [*values], *values.values())))


def exchange(collective: Collective, parties: Sequence[Party]) -> None:
    _call("exchange", collective, list(parties))


def assemble(
    axes: Sequence[Axis], pieces: Sequence[torch.Tensor]
) -> tuple[torch.Tensor, UnequalReplicas | None]:
    value, unequal = _call("assemble", list(axes), list(pieces))
    return value, _unequal(unequal)


def compare(
    found: torch.Tensor,
    expected: torch.Tensor,
    epsilon: float = 0.0,
    terms: int = 1,
    disturbed: Sequence[torch.Tensor] = (),
) -> Comparison:
    return Comparison(*_call("compare", found, expected, float(epsilon), terms, list(disturbed)))


def _unequal(fields: Any) -> UnequalReplicas | None:
    return fields and UnequalReplicas(fields[0], fields[1], fields[2], Comparison(*fields[3]))


def _verdict(fields: Any) -> Verdict:
    count, error, unequal, result, operand, obstacle = fields
    return Verdict(
        count, error, _unequal(unequal), result and Comparison(*result), operand, obstacle
    )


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
