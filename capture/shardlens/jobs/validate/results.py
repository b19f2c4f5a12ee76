"""Judges outputs and gradients against a reference: what both forms of the third oracle share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from shardlens.jobs.validate.matching import Holdings, Match, Matcher, Reference
from shardlens.jobs.validate.outline import Place
from shardlens.jobs.validate.program import Outcome
from shardlens.jobs.validate.report import Divergence, Gap


class Result(NamedTuple):
    """A value that must equal the sum of some references' values, over a divisor."""

    subject: str
    place: Place
    holdings: Holdings
    terms: list[tuple[Reference, int, torch.Tensor]]
    """Each with its probe and its value."""
    gradient: bool = False
    divisor: float = 1
    may_be_terms: bool = False


@dataclass
class Judgement:
    """How a module, or the script, fared against one reference."""

    reference: str
    subject: str
    values: int = 0
    gradients: int = 0
    error: float = 0.0
    gaps: list[Gap] = field(default_factory=list)
    divergence: Divergence | None = None

    @property
    def is_clean(self) -> bool:
        return self.divergence is None and not self.gaps and self.values + self.gradients > 0


Explain = Callable[[Result, Match], Divergence | str]
"""Traces a result that differs to its divergence, or returns a doubt."""


def judge(judgement: Judgement, results: list[Result], matcher: Matcher, explain: Explain) -> None:
    """Stops at the first divergence. Gaps with one reason are told once."""
    disturbed: dict[int, list[dict[int, torch.Tensor]]] = {}

    def disturbed_terms(reference: Reference) -> list[dict[int, torch.Tensor]]:
        if id(reference) not in disturbed:
            probes = [p for result in results for r, p, _ in result.terms if r is reference]
            disturbed[id(reference)] = reference.disturbed(probes)
        return disturbed[id(reference)]

    def variants(result: Result) -> list[torch.Tensor]:
        runs = [[run[p] for run in disturbed_terms(reference)] for reference, p, _ in result.terms]
        return [_total(list(terms), result.divisor) for terms in zip(*runs, strict=True)]

    def vanishes(result: Result, expected: torch.Tensor, match: Match) -> bool:
        """The gradient of a bias that a softmax ignores is zero, but for its rounding error."""
        gradients = [term for other in results if other.gradient for *_, term in other.terms]
        floor = matcher.rounding * max(map(_largest, gradients), default=0)
        return result.gradient and _largest(expected) + abs(match.comparison.found) <= floor

    open_results: dict[str, list[Result]] = {}
    for result in results:
        expected = _total([value for *_, value in result.terms], result.divisor)
        match = matcher.match(
            result.holdings,
            expected,
            result.may_be_terms,
            lambda: variants(result),  # noqa: B023
        )
        if match is None:
            reason = f"it has the shape {list(expected.shape)} in the reference"
        elif match.comparison.outcome == Outcome.UNDECIDED:
            if vanishes(result, expected, match):
                judgement.gradients += 1
                continue
            reason = "it is not a number, or no larger than its rounding error"
        elif match.differs:
            explanation = explain(result, match)
            if isinstance(explanation, Divergence):
                judgement.divergence = explanation
                return
            reason = explanation
        else:
            judgement.gradients += result.gradient
            judgement.values += not result.gradient
            judgement.error = max(judgement.error, match.comparison.error)
            continue
        open_results.setdefault(reason, []).append(result)
    for reason, (first, *others) in open_results.items():
        more = len({other.subject for other in others} - {first.subject})
        subject = f"{first.subject} and {more} more" if more else first.subject
        judgement.gaps.append(Gap(subject, reason, first.place))


def _largest(value: torch.Tensor) -> float:
    return float(value.abs().max()) if value.numel() else 0.0


def _total(terms: list[torch.Tensor], divisor: float) -> torch.Tensor:
    if len(terms) == 1 and divisor == 1:
        return terms[0]
    return sum(terms[1:], terms[0].to(torch.promote_types(terms[0].dtype, torch.float32))) / divisor
