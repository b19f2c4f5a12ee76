"""The third oracle for a whole script: its results equal those of the script on one rank."""

from __future__ import annotations

from shardlens.jobs.validate import doubts
from shardlens.jobs.validate.execution import Execution
from shardlens.jobs.validate.locating import Alignment, Scope, follow_back
from shardlens.jobs.validate.matching import Holdings, Match, Matcher, Reference, probes_of
from shardlens.jobs.validate.outline import Outline
from shardlens.jobs.validate.report import Divergence, Gap, spell_operation
from shardlens.jobs.validate.results import Judgement, Result, judge

# Autograd's notes for backward and its first tangent: they would stand in for the loss.
_BOOKKEEPING = ("aten.detach.default", "aten.alias.default", "aten.ones_like.default")


def align(outlines: list[Outline], reference: Outline) -> Alignment:
    return Alignment([Scope(o, range(len(o.steps))) for o in outlines], reference)


class ScriptOracle:
    """The results are the gradients, and the last values that stand for the whole.

    Those are DTensors, and plain tensors that all ranks agree on. Values in between may differ, as
    a sum does before it is divided by the number of ranks.
    """

    def __init__(self, outlines: list[Outline], execution: Execution, reference: Reference) -> None:
        self._outlines = outlines
        self._execution = execution
        self._reference = reference
        self._alignment = align(outlines, reference.outline)
        self._home = outlines[0]
        self._matcher = Matcher(outlines, {})

    def judge(self) -> Judgement:
        judgement = Judgement("script", "the script")
        gradients = self._gradients(judgement)
        steps = self._last_whole_values([holdings for _, holdings, _ in gradients])
        wanted = [(step, *self._alignment.outputs(step)[0]) for step in steps]
        probes = [probe for *_, probe in [*wanted, *gradients]]
        expected = self._reference.values(probes)
        results = []
        for step, holdings, probe in wanted:
            place = self._home.place(step)
            subject = f"the result of `{spell_operation(self._home.steps[step].name)}`"
            results.append(
                Result(subject, place, holdings, [(self._reference, probe, expected[probe])])
            )
        for name, holdings, probe in gradients:
            subject = (
                "the gradient of a tensor" if name.startswith("#") else f"the gradient of `{name}`"
            )
            place = self._home.place(max(holdings[0].origins, default=0))
            terms = [(self._reference, probe, expected[probe])]
            results.append(Result(subject, place, holdings, terms, gradient=True))
        judge(judgement, results, self._matcher, self._explain)
        return judgement

    def _gradients(self, judgement: Judgement) -> list[tuple[str, Holdings, int]]:
        tables = [dict(outline.gradients) for outline in self._outlines]
        theirs = dict(self._reference.outline.gradients)
        if any(table.keys() != theirs.keys() for table in tables):
            judgement.gaps.append(Gap("the gradients", "other tensors get one on a single rank"))
            return []
        return [
            (name, {rank: table[name] for rank, table in enumerate(tables)}, held.probe)
            for name, held in theirs.items()
        ]

    def _last_whole_values(self, also: list[Holdings]) -> list[int]:
        """The last steps usually cover all others, whose values then need not be fetched."""
        home = self._home
        candidates = self._candidates()
        parents = (parent for step in candidates for parent in home.steps[step].parents)
        last = candidates - home.ancestors(parents)
        found: list[int] = []
        covered: set[int] = set()
        for steps in (last, candidates - last):
            steps = steps - covered
            values = [self._alignment.outputs(step)[0][0] for step in steps] + also
            also = []
            if probes := [probe for holdings in values for probe in probes_of(holdings)]:
                self._matcher.values |= self._execution.run([], probes).values
            for step in sorted(steps, reverse=True):
                holdings = self._alignment.outputs(step)[0][0]
                if step not in covered and (
                    holdings[0].spread or self._matcher.same_everywhere(holdings)
                ):
                    found.append(step)
                    covered |= home.ancestors([step], stop=covered.__contains__)
        return sorted(found)

    def _candidates(self) -> set[int]:
        """The forward steps that come from something distributed."""
        home = self._home
        distributed: set[int] = set()
        for index, step in enumerate(home.steps):
            if step.kind in ("dtensor", "collective") or not distributed.isdisjoint(step.parents):
                distributed.add(index)
        return {
            index
            for index in distributed
            if home.place(index).phase in ("setup", "forward")
            and home.steps[index].name not in _BOOKKEEPING
            and not home.steps[index].parallelizing
            and self._alignment.outputs(index)
        }

    def _explain(self, result: Result, match: Match) -> Divergence | str:
        origins = list(result.holdings[0].origins)
        trail = follow_back(origins, match, self._alignment, self._execution, self._reference)
        doubt = doubts.about_script(self._alignment, trail, match, origins, result.gradient)
        return doubt or trail.divergence(self._home, result.subject, result.place, match, "script")
