"""The first two oracles: joins the ranks' claims into checks, and reads the verdicts."""

from __future__ import annotations

from collections import defaultdict
from typing import Any, NamedTuple

from shardlens.jobs.validate.claims import LOST_WRITE, READ
from shardlens.jobs.validate.outline import Claim, Held, Outline, Place, Spread
from shardlens.jobs.validate.program import Check, Operand, Outcome, Verdict
from shardlens.jobs.validate.report import Divergence, Gap, Report, spell_operation


class _Site(NamedTuple):
    name: str
    place: Place
    order: int
    spreads: list[Spread]
    obstacle: str


class Checks:
    def __init__(self, outlines: list[Outline]) -> None:
        self.checks: list[Check] = []
        self._sites: list[_Site] = []
        self._gaps: list[Gap] = []
        steps: dict[Any, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for outline in outlines:
            for index, step in enumerate(outline.steps):
                if step.claim:
                    place = outline.places[step.context]
                    key = (_spreads(step.claim)[0].ranks, step.name, place.stack, place.phase)
                    steps[key][outline.rank].append(index)
        for (ranks, *_), by_rank in steps.items():
            if {len(by_rank.get(rank, ())) for rank in ranks} != {
                len(next(iter(by_rank.values())))
            }:
                rank, (index, *_) = next(iter(by_rank.items()))
                name = spell_operation(outlines[rank].steps[index].name)
                reason = "it does not run equally often on all ranks of its mesh"
                self._gaps.append(Gap(f"`{name}`", reason, outlines[rank].place(index), True))
                continue
            for indices in zip(*(by_rank[rank] for rank in ranks), strict=True):
                self._join(ranks, [outlines[rank] for rank in ranks], indices)

    def first_divergence(self, verdicts: list[Verdict], replicas_only: bool) -> Divergence | None:
        judged = sorted(zip(self._sites, verdicts, strict=True), key=lambda pair: pair[0].order)
        for site, verdict in judged:
            spread = site.spreads[verdict.operand]
            cause = {READ: "read", LOST_WRITE: "lost_write"}.get(site.name, "")
            if unequal := verdict.unequal:
                details = {
                    "axis": spread.axis_names[unequal.axis],
                    "other_rank": spread.ranks[unequal.first],
                    "cause": cause if verdict.operand else "",
                }
                rank = spread.ranks[unequal.piece]
                return Divergence(
                    "replicas", site.place, rank, unequal.comparison, site.name, details
                )
            result = verdict.result
            if result and result.outcome == Outcome.DIFFERS and not replicas_only:
                rank = spread.owner(result.element)
                return Divergence(
                    "operations", site.place, rank, result, site.name, {"cause": cause}
                )
        return None

    def summarize(self, verdicts: list[Verdict], report: Report) -> list[Gap]:
        """Tells what agreed, and returns what could not be compared, each reason once."""
        if replicated := sum(verdict.replicated_values for verdict in verdicts):
            error = max(verdict.replica_error for verdict in verdicts)
            report.fact("compared", oracle="replicas", values=replicated, error=error)
        if errors := [verdict.result.error for verdict in verdicts if verdict.result]:
            report.fact("compared", oracle="operations", values=len(errors), error=max(errors))
        gaps = list(self._gaps)
        for site, verdict in zip(self._sites, verdicts, strict=True):
            if reason := site.obstacle or verdict.obstacle.partition("\n")[0]:
                gaps.append(
                    Gap(f"`{spell_operation(site.name)}` by itself", reason, site.place, True)
                )
        return list({(gap.subject, gap.reason): gap for gap in reversed(gaps)}.values())[::-1]

    def _join(
        self, ranks: tuple[int, ...], outlines: list[Outline], indices: tuple[int, ...]
    ) -> None:
        steps = [outline.steps[index] for outline, index in zip(outlines, indices, strict=True)]
        claims = [step.claim for step in steps if step.claim]
        first, place = claims[0], outlines[0].place(indices[0])
        spreads = _spreads(first)
        if any(_spreads(claim) != spreads for claim in claims):
            reason = "the ranks disagree on its shape or placements"
            self._gaps.append(Gap(f"`{spell_operation(steps[0].name)}`", reason, place))
            return
        obstacle = first.obstacle
        if any(
            repr(claim.call) != repr(first.call) for claim in claims if claim.call != first.call
        ):
            obstacle = "its arguments differ between ranks"

        def operand(position: int, source: int, declared: bool) -> Operand:
            probes = tuple(_held(claim)[position].probe for claim in claims)
            return Operand(
                spreads[position].axes, spreads[position].shape, probes, source, declared
            )

        inputs = [operand(i, -1, declared) for i, (_, declared) in enumerate(first.inputs)]
        outputs = [
            operand(len(inputs) + i, -1 if obstacle else source, True)
            for i, (_, source) in enumerate(first.outputs)
        ]
        call = (first.call,) if first.call else ()
        self.checks.append(Check(ranks, call, inputs, outputs, first.epsilon))
        self._sites.append(_Site(steps[0].name, place, indices[0], spreads, obstacle))


def _held(claim: Claim) -> list[Held]:
    return [held for held, _ in claim.inputs] + [held for held, _ in claim.outputs]


def _spreads(claim: Claim) -> list[Spread]:
    return [held.spread for held in _held(claim) if held.spread]
