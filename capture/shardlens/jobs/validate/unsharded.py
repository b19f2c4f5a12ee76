"""The third oracle: chooses the references, and weighs what they say."""

from __future__ import annotations

import functools
from collections.abc import Callable

from shardlens.jobs.validate import doubts
from shardlens.jobs.validate.errors import Incomparable
from shardlens.jobs.validate.execution import Execution
from shardlens.jobs.validate.matching import Matcher, Reference
from shardlens.jobs.validate.module_oracle import ModuleOracle, Stages
from shardlens.jobs.validate.outline import Outline, Place
from shardlens.jobs.validate.processes import Process
from shardlens.jobs.validate.rendezvous import Captured
from shardlens.jobs.validate.replicas import Family, Replica, find_replicas, sender_of
from shardlens.jobs.validate.report import Gap
from shardlens.jobs.validate.results import Judgement
from shardlens.jobs.validate.script_oracle import ScriptOracle, align

_NAME_ONE = "name the unsharded model with `reference`"


class Unsharded:
    """A module is right if any way of building its unsharded form agrees with it."""

    def __init__(
        self,
        ranks: list[Captured],
        matcher: Matcher,
        execution: Execution,
        capture_alone: Callable[[], Captured],
    ) -> None:
        """`capture_alone` runs the script on one rank, or raises `Incomparable`."""
        self._ranks = ranks
        self._outlines = [rank.outline for rank in ranks]
        self._matcher = matcher
        self._execution = execution
        self._capture_alone = capture_alone
        self._modules = ModuleOracle(self._outlines, matcher, execution)

    def judge(self, families: list[Family], named: bool) -> list[Judgement]:
        """With `named`, the target's `reference` is the only one."""
        if named:
            return self._against_named(families)
        judgements = []
        for family in families:
            judgements.append(self._judge_module(family))
            if judgements[-1].divergence:
                return judgements
        if families and any(step.name == "recv" for o in self._outlines for step in o.steps):
            reason = f"its stages were compared one by one; {_NAME_ONE}"
            return [*judgements, Judgement("", "", gaps=[Gap("the pipeline as a whole", reason)])]
        all_clean = bool(judgements) and all(judgement.is_clean for judgement in judgements)
        by_hand = next(filter(None, map(_sharding_outside_modules, self._outlines)), None)
        if all_clean and doubts.inputs_depend_on_rank(align(self._outlines, Outline(0))):
            if by_hand is None:
                return judgements
            reason = "it is outside the model, and the script's data depends on the rank"
            gap = Gap("the tensor that is made of shards", reason, by_hand)
            return [*judgements, Judgement("", "", gaps=[gap])]
        script = self._attempt("script", "the script", self._judge_script)
        if script.divergence or script.is_clean:
            return [*(j for j in judgements if j.is_clean or script.divergence), script]
        return judgements if all_clean and by_hand is None else [*judgements, script]

    def _judge_module(self, family: Family) -> Judgement:
        subject = f"`{next(iter(family.values())).class_name}`"

        def against(source: str, host: Callable[[Replica], tuple[Process, int]]) -> Judgement:
            def run() -> Judgement:
                replicas = find_replicas(family, self._outlines, self._matcher)
                return self._modules.judge([[replica] for replica in replicas], source, host)

            return self._attempt(source, subject, run)

        first = against("module", self._own_process)
        if first.is_clean:
            return first
        second = against("script_module", self._process_alone)
        return min(
            first, second, key=lambda j: (not j.is_clean, not j.divergence, -j.values - j.gradients)
        )

    def _judge_script(self) -> Judgement:
        alone = self._alone()
        reference = Reference(alone.process, 0, alone.outline)
        return ScriptOracle(self._outlines, self._execution, reference).judge()

    def _against_named(self, families: list[Family]) -> list[Judgement]:
        def run() -> Judgement:
            replicas = [
                r for f in families for r in find_replicas(f, self._outlines, self._matcher)
            ]
            if not replicas:
                raise Incomparable("the script calls no sharded module")
            batches = _pipelines(replicas, self._outlines)
            largest = max(
                batches, key=lambda stages: sum(len(s.root.calls[0].members) for s in stages)
            )
            alike = [stages for stages in batches if stages[0].family is largest[0].family]
            return self._modules.judge(alike, "function", self._own_process)

        return [self._attempt("function", "the model", run)]

    def _attempt(self, source: str, subject: str, run: Callable[[], Judgement]) -> Judgement:
        try:
            return run()
        except Incomparable as error:
            reason = {
                "script": f"on one rank, {error}; {_NAME_ONE}",
                "function": f"against `reference`, {error}",
            }.get(source, f"unsharded, {error}")
            return Judgement(source, subject, gaps=[Gap(subject, reason)])

    def _own_process(self, replica: Replica) -> tuple[Process, int]:
        rank = self._ranks[replica.ranks[0]]
        return rank.process, [root is replica.root for root in rank.outline.roots].index(True)

    def _process_alone(self, replica: Replica) -> tuple[Process, int]:
        alone, position = self._alone(), self._own_process(replica)[1]
        for root in alone.outline.roots[position : position + 1]:
            if root.calls and root.calls[0].members.keys() == replica.root.calls[0].members.keys():
                return alone.process, position
        raise Incomparable("the script builds another module on one rank")

    def _alone(self) -> Captured:
        if isinstance(self._alone_or_not, Incomparable):
            raise self._alone_or_not
        return self._alone_or_not

    @functools.cached_property
    def _alone_or_not(self) -> Captured | Incomparable:
        try:
            return self._capture_alone()
        except Incomparable as error:
            return error


def _sharding_outside_modules(outline: Outline) -> Place | None:
    """A `from_local` of something computed from shards, which no module's reference covers."""
    inside = {index for root in outline.roots for call in root.calls for index in call.steps}
    for index, step in enumerate(outline.steps):
        place = outline.place(index)
        if step.name != "dtensor.from_local" or index in inside or place.agent:
            continue
        if place.phase == "forward" and any(
            outline.steps[earlier].kind == "dtensor" for earlier in outline.ancestors(step.parents)
        ):
            return place
    return None


def _pipelines(replicas: list[Replica], outlines: list[Outline]) -> list[Stages]:
    """Chains each replica to the one that sends it its input."""
    senders = [sender_of(replica, outlines) for replica in replicas]
    chains = [[r] for r, sender in zip(replicas, senders, strict=True) if sender is None]
    for chain in chains:
        while following := [
            replica
            for replica, sender in zip(replicas, senders, strict=True)
            if sender in chain[-1].ranks and all(replica is not stage for stage in chain)
        ]:
            chain.append(following[0])
    if not chains:
        raise Incomparable("no stage of the pipeline is the first")
    return chains
