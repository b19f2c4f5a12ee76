"""What a captured rank tells about its program: which value is what, and where it came from."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardlens.jobs.validate.program import Axis, AxisKind, Call, Integers


class Frame(NamedTuple):
    path: str
    range: Integers
    function: str


class Place(NamedTuple):
    """A context of the trace, in a form that compares across ranks."""

    stack: tuple[Frame, ...] = ()
    """Outermost first."""
    module: str | None = None
    module_id: int = -1
    phase: str = "setup"
    agent: str = ""

    def line(self) -> str:
        if not self.stack:
            return "library code"
        return f"{self.stack[-1].path.rpartition('/')[2]}:{self.stack[-1].range[0]}"


class Spread(NamedTuple):
    """How a DTensor lies on its mesh."""

    ranks: Integers
    axis_names: tuple[str, ...]
    axes: tuple[Axis, ...]
    shape: Integers

    def owner(self, element: Sequence[int]) -> int:
        """A rank that holds an element."""
        index, sizes, position = list(element), list(self.shape), 0
        for axis in self.axes:
            part = 0
            if axis.kind == AxisKind.SHARD and index:
                strip = -(-sizes[axis.dim] // axis.split_factor)
                length = -(-strip // axis.size)
                which, rest = divmod(index[axis.dim], strip)
                part = rest // length
                index[axis.dim] = which * length + rest % length
                sizes[axis.dim] = min(length, strip - part * length) * axis.split_factor
            position = position * axis.size + part
        return self.ranks[position]


class Held(NamedTuple):
    """A rank's part of a value at one moment."""

    probe: int
    view: int
    shape: Integers
    spread: Spread | None
    origins: Integers
    """The steps that made it what it is."""


class Claim(NamedTuple):
    """A rank's side of a check. An output comes with its `Operand.source`."""

    call: Call | None
    inputs: list[tuple[Held, bool]]
    """With its `Operand.declared`."""
    outputs: list[tuple[Held, int]]
    epsilon: float = 0.0
    obstacle: str = ""
    """Why only replicas can be compared."""


class Step(NamedTuple):
    """An op or a boundary that no other one encloses."""

    name: str
    kind: str
    context: int
    inputs: Integers
    """Views."""
    parents: Integers
    """The steps that made its inputs."""
    outputs: list[Held]
    signature: Hashable
    """Its arguments, without the tensors."""
    digest: int
    """Of the constants and random numbers that it brings in; else 0."""
    claim: Claim | None
    parallelizing: bool = False
    """It is part of `parallelize_module`, `fully_shard` or the like."""


@dataclass
class RootCall:
    context: int
    steps: range
    members: dict[str, Held]
    """Parameters and buffers."""
    inputs: list[Held]
    outputs: list[Held] = field(default_factory=list)
    tangents: dict[int, list[Held]] = field(default_factory=dict)
    """For an output, the gradients that reached it."""


@dataclass
class Root:
    """A module that the script itself calls, during the first training step."""

    class_name: str
    module_ids: set[int]
    averaged: dict[str, tuple[Integers, float]]
    """For a data-parallel parameter, the ranks whose gradients are summed, and the divisor."""
    calls: list[RootCall] = field(default_factory=list)
    gradients: dict[str, Held] = field(default_factory=dict)
    """After the last backward pass, and again when the step ends if they changed."""
    final_gradients: dict[str, Held] = field(default_factory=dict)
    gradient_doubt: str = ""
    """Why its gradients may differ from those of the module alone and yet be right."""
    doubt: str = ""


@dataclass
class Outline:
    rank: int
    steps: list[Step] = field(default_factory=list)
    places: list[Place] = field(default_factory=list)
    """By context."""
    roots: list[Root] = field(default_factory=list)
    gradients: list[tuple[str, Held]] = field(default_factory=list)
    """Of all leaves, when the first step ends."""
    norms: dict[int, tuple[float, int]] = field(default_factory=dict)
    """For some probes, the norm that PyTorch itself computed, and the context."""
    epsilon: float = 0.0
    """Of the coarsest arithmetic."""
    terms: int = 1
    """No sum is longer."""
    dropouts: int = 0
    too_large: bool = False
    texts: dict[str, str] = field(default_factory=dict)
    facts: list[dict[str, Any]] = field(default_factory=list)
    """The exception or limit that ended the run, with a `stack` in place of the frame."""

    def place(self, step: int) -> Place:
        return self.places[self.steps[step].context]

    def ancestors(
        self, origins: Iterable[int], stop: Callable[[int], bool] = lambda _: False
    ) -> set[int]:
        """`origins` and all that they came from, without the steps at which to `stop`."""
        seen: set[int] = set()
        found: set[int] = set()
        pending = list(origins)
        while pending:
            step = pending.pop()
            if step not in seen:
                seen.add(step)
                if not stop(step):
                    found.add(step)
                    pending += self.steps[step].parents
        return found
