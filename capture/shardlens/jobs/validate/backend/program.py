"""What the backend takes and gives. `capture/backend/` documents the structs of the same names.

The order of the fields is the wire format.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple

import torch

Integers = tuple[int, ...]


class ArgumentKind(IntEnum):
    DEFAULT = 0
    NONE = 1
    BOOL = 2
    INTEGER = 3
    REAL = 4
    COMPLEX = 5
    TEXT = 6
    LIST = 7
    TENSOR = 8
    DEVICE = 9


class Argument(NamedTuple):
    kind: ArgumentKind
    integer: int = 0
    real: float = 0.0
    text: str = ""
    items: tuple[Argument, ...] = ()


class Call(NamedTuple):
    name: str
    overload: str
    arguments: tuple[Argument, ...]


class Storage(NamedTuple):
    accelerated: bool
    data: torch.Tensor | None


class View(NamedTuple):
    storage: int
    dtype: int
    offset: int
    sizes: Integers
    strides: Integers
    conjugate: bool
    negative: bool


class Collective(NamedTuple):
    kind: str
    ranks: Integers
    reduce: str = ""
    root: int = -1
    tag: int = 0


class InstructionKind(IntEnum):
    CALL = 0
    COLLECTIVE = 1
    PROBE = 2


class Instruction(NamedTuple):
    kind: InstructionKind
    number: int
    inputs: Integers
    outputs: Integers


class Program(NamedTuple):
    rank: int
    storages: list[Storage]
    views: list[View]
    calls: list[Call]
    collectives: list[Collective]
    instructions: list[Instruction]


class Devices(NamedTuple):
    accelerator: str = "cpu"
    host: str = "cpu"


class Axis(NamedTuple):
    kind: int
    size: int
    dim: int = 0
    split_factor: int = 1
    reduce: str = ""
    order: float = 0.0


class Operand(NamedTuple):
    axes: tuple[Axis, ...]
    probes: list[int]
    source: int = -1
    declared: bool = True


class Check(NamedTuple):
    call: tuple[Call, ...]
    """One, or none for a boundary."""
    inputs: list[Operand]
    outputs: list[Operand]
    epsilon: float


def read_axes(axes: list[Any]) -> tuple[Axis, ...]:
    """As the server sends them."""
    return tuple(Axis(*axis)._replace(order=float(axis[-1])) for axis in axes)
