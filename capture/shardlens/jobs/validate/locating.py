"""Follows a wrong result back to the first value that diverges from the reference."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple

from shardlens.jobs.validate.execution import Execution
from shardlens.jobs.validate.matching import Holdings, Match, Matcher, Reference, probes_of
from shardlens.jobs.validate.outline import Outline, Place
from shardlens.jobs.validate.report import Divergence

# An error this much smaller than the result's is rounding, even where no formula allows for it.
_NEGLIGIBLE_SHARE = 1 / 30


class Scope(NamedTuple):
    """The steps of a rank that have counterparts in a reference."""

    outline: Outline
    steps: Iterable[int]
    outer_frames: int = 0
    """How many frames of their stacks the reference lacks."""


class Alignment:
    """Steps correspond when the same op runs equally often at the same place.

    Steps are named by their index on the first rank.
    """

    def __init__(self, scopes: list[Scope], reference: Outline) -> None:
        self.outlines = [scope.outline for scope in scopes]
        self.home = self.outlines[0]
        self.reference = reference
        self.on_ranks: dict[int, list[int]] = {}
        self.in_reference: dict[int, int] = {}
        tables = list(map(_by_place, scopes))
        theirs = _by_place(Scope(reference, range(len(reference.steps))))
        for key, own in tables[0].items():
            if all(len(table[key]) == len(own) for table in tables[1:]):
                for position, step in enumerate(own):
                    self.on_ranks[step] = [table[key][position] for table in tables]
                if len(theirs[key]) == len(own):
                    self.in_reference.update(zip(own, theirs[key], strict=True))

    def outputs(self, step: int) -> list[tuple[Holdings, int]]:
        """Each with the reference's probe for it. Empty if the step has no counterpart."""
        if step not in self.in_reference:
            return []
        ours = zip(self.outlines, self.on_ranks[step], strict=True)
        lists = {outline.rank: outline.steps[index].outputs for outline, index in ours}
        theirs = self.reference.steps[self.in_reference[step]].outputs
        if any(len(outputs) != len(theirs) for outputs in lists.values()):
            return []
        return [
            ({rank: outputs[i] for rank, outputs in lists.items()}, held.probe)
            for i, held in enumerate(theirs)
        ]


class Trail(NamedTuple):
    """What lies between a wrong result and the last values that were right."""

    steps: set[int]
    matches: dict[int, Match]
    """Of those among them that differ."""

    def divergence(
        self, outline: Outline, subject: str, place: Place, result: Match, reference: str
    ) -> Divergence:
        """`place` and `result` are those of the wrong result itself."""
        error = result.comparison.error
        details = {
            "reference": reference,
            "subject": subject,
            "subject_error": error if math.isfinite(error) else 1,
        }
        located = [step for step in self.matches if outline.place(step).stack]
        if not located:
            return Divergence("unsharded", place, result.rank, result.comparison, "", details)
        step = min(located)
        match, name = self.matches[step], outline.steps[step].name
        return Divergence(
            "unsharded", outline.place(step), match.rank, match.comparison, name, details
        )


def follow_back(
    origins: Iterable[int],
    result: Match,
    alignment: Alignment,
    execution: Execution,
    reference: Reference,
) -> Trail:
    """Executes both graphs again, this time looking at every value that the result depends on."""
    home, origins = alignment.home, list(origins)
    outputs = {step: alignment.outputs(step) for step in home.ancestors(origins)}
    pairs = [pair for pairs in outputs.values() for pair in pairs]
    wanted = [probe for holdings, _ in pairs for probe in probes_of(holdings)]
    matcher = Matcher(alignment.outlines, execution.run([], wanted).values)
    expected = reference.values([probe for _, probe in pairs])
    negligible = min(result.comparison.error, 1) * _NEGLIGIBLE_SHARE
    differing: dict[int, Match] = {}

    def agrees(step: int) -> bool:
        matches = [matcher.match(ours, expected[theirs], True) for ours, theirs in outputs[step]]
        wrong = [m for m in matches if m and m.differs and m.comparison.error > negligible]
        if wrong:
            differing[step] = wrong[0]
        return not wrong and bool(matches) and matches[0] is not None

    return Trail(home.ancestors(origins, stop=agrees), differing)


def _by_place(scope: Scope) -> dict[Hashable, list[int]]:
    table: dict[Hashable, list[int]] = defaultdict(list)
    for index in scope.steps:
        place = scope.outline.place(index)
        if not place.agent:
            frame = place.stack[scope.outer_frames :][-1:]
            name = scope.outline.steps[index].name
            table[name, frame, place.module, place.phase == "backward"].append(index)
    return table
