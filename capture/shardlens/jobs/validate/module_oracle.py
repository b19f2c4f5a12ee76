"""The third oracle for a module: its outputs and gradients equal the unsharded module's."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from shardlens.jobs.validate import doubts
from shardlens.jobs.validate.errors import Incomparable
from shardlens.jobs.validate.execution import Execution
from shardlens.jobs.validate.locating import Alignment, Scope, follow_back
from shardlens.jobs.validate.matching import Holdings, Match, Matcher, Reference, plain_spread
from shardlens.jobs.validate.outline import Held, Outline, Place, Root
from shardlens.jobs.validate.processes import Process
from shardlens.jobs.validate.program import AxisKind, Probe
from shardlens.jobs.validate.replicas import Replica, communicates_by_hand, input_spread
from shardlens.jobs.validate.report import Divergence, Gap
from shardlens.jobs.validate.results import Judgement, Result, judge

Stages = list[Replica]
"""The replicas that one batch passes through: one, unless they form a pipeline."""
Host = Callable[[Replica], tuple[Process, int]]
"""The process that runs a replica's reference, and the number of the root there."""


class _Run(NamedTuple):
    stages: Stages
    reference: Reference
    outputs: list[list[tuple[int, torch.Tensor]]]
    gradients: dict[str, tuple[int, torch.Tensor]]
    doubt: str
    """About the gradients."""


def needed_probes(outline: Outline, root: Root) -> list[Probe]:
    held = [*root.gradients.values(), *root.final_gradients.values()]
    for call in root.calls:
        held += [*call.members.values(), *call.inputs, *call.outputs]
        held += [tangent for tangents in call.tangents.values() for tangent in tangents]
    return [Probe(outline.rank, value.probe) for value in held]


class ModuleOracle:
    """The reference gets the sharded run's parameters, inputs and gradients of the outputs."""

    def __init__(self, outlines: list[Outline], matcher: Matcher, execution: Execution) -> None:
        self._outlines = outlines
        self._matcher = matcher
        self._execution = execution

    def judge(self, batches: list[Stages], source: str, host: Host) -> Judgement:
        runs = [self._run(stages, source, host) for stages in batches]
        judgement = Judgement(source, f"`{batches[0][0].root.class_name}`")
        results = [result for run in runs for result in self._outputs(run)]
        results += self._gradients(runs, judgement)
        by_reference = {id(run.reference): run for run in runs}

        def explain(result: Result, match: Match) -> Divergence | str:
            return self._explain(by_reference[id(result.terms[0][0])], result, match, source)

        judge(judgement, results, self._matcher, explain)
        return judgement

    def _run(self, stages: Stages, source: str, host: Host) -> _Run:
        first, last = stages[0], stages[-1]
        count = len(first.root.calls)
        if any(len(stage.root.calls) != count for stage in stages):
            raise Incomparable("its stages do not run equally often")
        calls = [(self._members(stages, call), self._inputs(first, call)) for call in range(count)]
        process, root = host(first)
        outputs = process.call("reference_forward", root, source, calls)
        tangents, doubt = [], ""
        for call, shown in enumerate(outputs):
            if len(shown) != len(last.root.calls[call].outputs):
                raise Incomparable("it returns another number of tensors there")
            given = {
                i: self._tangent(last, call, i, shown[i][1]) for i in last.root.calls[call].tangents
            }
            tangents.append({i: tangent for i, tangent in given.items() if tangent is not None})
            if len(tangents[-1]) < len(given):
                doubt = "the ranks compute different losses from one output"
        gradients, outline, graph = process.call("reference_backward", tangents)
        return _Run(stages, Reference(process, graph, outline), outputs, gradients, doubt)

    def _members(self, stages: Stages, call: int) -> dict[str, torch.Tensor]:
        """The parameters and buffers that have changed since the call before."""
        members = {}
        for stage in stages:
            calls = stage.root.calls
            for name, held in calls[call].members.items():
                if call == 0 or held != calls[call - 1].members.get(name):
                    holdings = stage.holdings(lambda root: root.calls[call].members[name])  # noqa: B023
                    value = self._full(holdings)
                    if value is None:
                        raise Incomparable(f"`{name}` is no DTensor, and differs between ranks")
                    members[name] = value
        return members

    def _inputs(self, replica: Replica, call: int) -> list[torch.Tensor]:
        inputs = []
        for position in range(len(replica.root.calls[call].inputs)):
            spread = input_spread(replica, call, position, self._outlines, self._matcher)
            holdings = replica.holdings(lambda root: root.calls[call].inputs[position])  # noqa: B023
            value = spread and self._matcher.full(holdings, spread)
            if value is None:
                raise Incomparable("the ranks' inputs do not make up one tensor")
            inputs.append(value)
        return inputs

    def _tangent(
        self, replica: Replica, call: int, position: int, expected: torch.Tensor
    ) -> torch.Tensor | None:
        """It is sharded as the output is; each term of a sum gets all of it."""
        output = replica.holdings(lambda root: root.calls[call].outputs[position])
        match = self._matcher.match(output, expected, sums=True)
        sharded = match and match.spread.axes[0].kind == AxisKind.SHARD
        parts = []
        for index in range(len(replica.root.calls[call].tangents[position])):
            holdings = replica.holdings(lambda root: root.calls[call].tangents[position][index])  # noqa: B023
            if match and sharded and not _first(holdings).spread:
                parts.append(self._matcher.full(holdings, match.spread))
            else:
                parts.append(self._full(holdings))
        usable = [part for part in parts if part is not None and part.shape == expected.shape]
        return sum(usable[1:], usable[0]) if len(usable) == len(parts) else None

    def _full(self, holdings: Holdings) -> torch.Tensor | None:
        spread = _first(holdings).spread or plain_spread(tuple(holdings), AxisKind.REPLICATE)
        return self._matcher.full(holdings, spread)

    def _outputs(self, run: _Run) -> list[Result]:
        last = run.stages[-1]
        return [
            Result(
                f"the output of `{last.root.class_name}`",
                self._place(last, call),
                last.holdings(lambda root: root.calls[call].outputs[position]),  # noqa: B023
                [(run.reference, *shown)],
                may_be_terms=True,
            )
            for call, outputs in enumerate(run.outputs)
            for position, shown in enumerate(outputs)
        ]

    def _gradients(self, runs: list[_Run], judgement: Judgement) -> list[Result]:
        """A gradient sums up the batches of all the ranks that share its parameter."""
        results: dict[tuple[str, tuple[int, ...]], Result] = {}
        for run in runs:
            for stage in run.stages:
                root, place = stage.root, self._place(stage, 0)
                for name in (
                    root.calls[0].members.keys()
                    & run.gradients.keys() - root.final_gradients.keys()
                ):
                    if name not in root.gradients:
                        judgement.gaps[:1] = [
                            Gap(f"the gradient of `{name}`", "none arrived", place)
                        ]
                for name in root.gradients | root.final_gradients:
                    holdings = stage.holdings(lambda r: (r.final_gradients | r.gradients)[name])  # noqa: B023
                    averaged, divisor = root.averaged.get(name, ((), 1))
                    sharing = {*holdings, *averaged}
                    terms = [
                        (other.reference, *other.gradients[name])
                        for other in runs
                        if name in other.gradients
                        and any(sharing.intersection(s.ranks) for s in other.stages)
                    ]
                    if len(terms) > 1 and not averaged and _first(holdings).spread:
                        divisor = self._divisor(holdings, [term for *_, term in terms])
                    if terms:
                        subject = f"the gradient of `{name}`"
                        result = Result(subject, place, holdings, terms, True, divisor)
                        results.setdefault((name, tuple(holdings)), result)
        return list(results.values())

    def _divisor(self, holdings: Holdings, terms: list[torch.Tensor]) -> int:
        """Where the script itself reduces over the batches, it may take their sum or their mean."""
        match = self._matcher.match(holdings, sum(terms[1:], terms[0]), sums=False)
        return len(terms) if match and match.comparison.factor < (1 + 1 / len(terms)) / 2 else 1

    def _explain(self, run: _Run, result: Result, match: Match, source: str) -> Divergence | str:
        stage = next((s for s in run.stages if s.ranks[0] in result.holdings), None)
        if stage is None:
            stage = run.stages[-1]
        root, outline = stage.root, self._outlines[stage.ranks[0]]
        doubt = doubts.about_module(outline, root)
        if result.gradient:
            name = result.subject.split("`")[1]
            doubt = doubt or run.doubt or doubts.about_gradient(outline, root, name)
            adds_up = abs(match.comparison.factor / len(stage.ranks) - 1) < 0.02
            if adds_up and len(stage.ranks) > 1 and communicates_by_hand(outline, root):
                doubt = doubt or "the ranks feed in equal batches, which may be meant to add up"
        if doubt:
            return doubt
        frames = len(result.place.stack)
        scopes = [self._scope(rank, stage.family[rank], frames) for rank in stage.ranks]
        alignment = Alignment(scopes, run.reference.outline)
        origins = result.holdings.get(outline.rank, _first(result.holdings)).origins
        origins = origins if outline.rank in result.holdings else ()
        trail = follow_back(origins, match, alignment, self._execution, run.reference)
        return trail.divergence(outline, result.subject, result.place, match, source)

    def _scope(self, rank: int, root: Root, frames: int) -> Scope:
        """With several calls, backward ops cannot be told apart by their order."""
        outline = self._outlines[rank]
        steps = [index for call in root.calls for index in call.steps]
        if len(root.calls) == 1:
            last = max((o for held in root.gradients.values() for o in held.origins), default=0)
            for index in range(root.calls[0].steps.stop, last + 1):
                place = outline.place(index)
                if place.phase == "backward" and place.module_id in root.module_ids:
                    steps.append(index)
        return Scope(outline, steps, frames)

    def _place(self, replica: Replica, call: int) -> Place:
        return self._outlines[replica.ranks[0]].places[replica.root.calls[call].context]


def _first(holdings: Holdings) -> Held:
    return next(iter(holdings.values()))
