"""Writes the trace that a validation answers with (docs/protocol.md, "Validation")."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch

from shardlens.jobs.validate.outline import Frame, Place
from shardlens.jobs.validate.program import Comparison
from shardlens.record.writer import Writer
from shardlens.request import Request, Send


class Divergence(NamedTuple):
    oracle: str
    place: Place
    rank: int
    comparison: Comparison
    operation: str = ""
    details: dict[str, Any] = {}  # noqa: RUF012


class Gap(NamedTuple):
    """Something that was not validated."""

    subject: str
    reason: str
    place: Place = Place()
    covered: bool = False
    """What is computed from it is compared with the unsharded model all the same."""


class Report:
    def __init__(self, request: Request, send: Send) -> None:
        self.texts: dict[str, str] = {}
        """Of the user's files, by path."""
        self.activity = "starting"
        self._writer = Writer(send)
        self._files: dict[str, int] = {}
        begin = {"rank": 0, "world_size": request.world_size, "torch": str(torch.__version__)}
        self._writer.write("begin", begin)

    def progress(self, message: str, fraction: float) -> None:
        self.activity = message
        self._writer.fact("progress", message=message, fraction=fraction)
        self._writer.mark("step")

    def fact(self, kind: str, stack: tuple[Frame, ...] = (), /, **fields: Any) -> None:
        self._writer.fact(kind, frame=self._frame(stack), **fields)

    def gap(self, gap: Gap) -> None:
        fields = {"subject": gap.subject, "reason": gap.reason, "covered": gap.covered}
        self.fact("not_validated", gap.place.stack, **fields)

    def divergence(self, divergence: Divergence) -> None:
        oracle, place, rank, comparison, operation, details = divergence
        finite = math.isfinite(comparison.error)
        self.fact(
            "divergence",
            place.stack,
            oracle=oracle,
            operation=spell_operation(operation),
            module=place.module or "",
            phase=place.phase,
            rank=rank,
            element=str(comparison.element) if comparison.element else "",
            expected=f"{comparison.expected:.6g}",
            found=f"{comparison.found:.6g}",
            finite=finite,
            error=comparison.error if finite else 0,
            tolerance=comparison.tolerance,
            factor=comparison.factor if finite else 0,
            **details,
        )

    def end(self, ending: str) -> None:
        self._writer.write("end", ending)
        self._writer.flush()

    def _frame(self, stack: tuple[Frame, ...]) -> int:
        frame = -1
        for path, points, function in stack:
            if path not in self._files:
                file = {"path": path, "text": self.texts.get(path, "")}
                self._files[path] = self._writer.define("file", file)
            position = self._writer.intern("range", self._files[path], *points)
            frame = self._writer.intern("frame", position, function, frame)
        return frame


def spell_operation(name: str) -> str:
    """`mm` for "aten.mm.default", `from_local` for "dtensor.from_local"."""
    parts = name.split(".")
    return ".".join(parts[parts[0] in ("aten", "dtensor") : 2])
