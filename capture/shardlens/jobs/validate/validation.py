"""One validation: captures the ranks, executes their graphs and applies the oracles."""

from __future__ import annotations

from shardlens.jobs.validate import native
from shardlens.jobs.validate.checks import Checks
from shardlens.jobs.validate.errors import Incomparable, Limit
from shardlens.jobs.validate.execution import Execution
from shardlens.jobs.validate.launcher import Launcher
from shardlens.jobs.validate.lineage import norm_of
from shardlens.jobs.validate.matching import Matcher
from shardlens.jobs.validate.module_oracle import needed_probes
from shardlens.jobs.validate.outline import Outline
from shardlens.jobs.validate.program import Probe
from shardlens.jobs.validate.rendezvous import Captured
from shardlens.jobs.validate.replicas import find_families
from shardlens.jobs.validate.report import Gap, Report
from shardlens.jobs.validate.unsharded import Unsharded


class Validation:
    """Each `judge` method reports what it finds, and returns whether nothing diverged."""

    def __init__(self, ranks: list[Captured], launcher: Launcher, report: Report) -> None:
        self._ranks = ranks
        self._outlines = [rank.outline for rank in ranks]
        self._launcher = launcher
        self._options = launcher.options
        self._report = report
        self._checks = Checks(self._outlines)
        self._families = find_families(self._outlines)
        processes, programs = [r.process for r in ranks], [r.program for r in ranks]
        self._execution = Execution(processes, programs, self._options.backend, launcher.store())
        for outline in self._outlines:
            report.texts |= outline.texts

    def judge(self) -> bool:
        report = self._report
        report.progress(f"executing the graphs ({self._options.backend})", 0.7)
        executed = self._execute()
        self._describe(executed)
        if divergence := self._checks.first_divergence(executed.verdicts, replicas_only=False):
            report.divergence(divergence)
            return False
        gaps = self._checks.summarize(executed.verdicts, report)

        report.progress("comparing with the unsharded model", 0.85)
        matcher = Matcher(self._outlines, executed.values)
        oracle = Unsharded(self._ranks, matcher, self._execution, self._launcher.capture_alone)
        judgements = oracle.judge(self._families, bool(self._options.reference))
        diverged = next((j.divergence for j in judgements if j.divergence), None)
        for judgement in judgements:
            if judgement.values + judgement.gradients and not judgement.divergence:
                fields = ("reference", "subject", "values", "gradients", "error")
                details = {name: getattr(judgement, name) for name in fields}
                report.fact("compared", oracle="unsharded", **details)
            gaps += judgement.gaps
        if diverged:
            report.divergence(diverged)
            return False
        for gap in gaps:
            report.gap(gap)
        return not self._options.cuda_graph or self._judge_cuda_graph(executed)

    def judge_replicas(self) -> bool:
        verdicts = self._execute().verdicts
        if divergence := self._checks.first_divergence(verdicts, replicas_only=True):
            self._report.divergence(divergence)
        return divergence is None

    def _judge_cuda_graph(self, eager: native.Executed) -> bool:
        """The replay must pass the first two oracles, and give what the third has just accepted."""
        self._report.progress("replaying as a CUDA graph", 0.95)
        self._execution.cuda_graph = True
        try:
            replayed = self._execute()
        except Incomparable as error:
            self._report.gap(Gap("the replay as a CUDA graph", str(error)))
            return True
        self._describe(replayed)
        if divergence := self._checks.first_divergence(replayed.verdicts, replicas_only=False):
            self._report.divergence(divergence)
            return False
        epsilon = max(outline.epsilon for outline in self._outlines)
        terms = max(outline.terms for outline in self._outlines)
        comparisons = [
            native.compare(replayed.values[probe], value, epsilon, terms)
            for probe, value in eager.values.items()
        ]
        if errors := [comparison.error for comparison in comparisons if not comparison.outcome]:
            self._report.fact(
                "compared", oracle="cuda_graph", values=len(errors), error=max(errors)
            )
        if len(errors) < len(comparisons):
            subject = f"{len(comparisons) - len(errors)} values of the CUDA graph"
            self._report.gap(Gap(subject, "they differ from one execution to the next"))
        return True

    def _execute(self) -> native.Executed:
        kept = [Probe(outline.rank, probe) for outline in self._outlines for probe in outline.norms]
        for family in self._families:
            for rank, root in family.items():
                kept += needed_probes(self._outlines[rank], root)
        executed = self._execution.run(self._checks.checks, kept)
        exact = self._options.backend == "lockstep" and self._options.device == "cpu"
        for outline in self._outlines:
            _check_reproduced(outline, executed.values, 1e-2 if exact else 0.5)
        return executed

    def _describe(self, executed: native.Executed) -> None:
        fields = self._execution.describe(executed) | {"device": self._options.device}
        self._report.fact("execution", graph="the recorded graph", **fields)


def _check_reproduced(outline: Outline, values: native.Values, tolerance: float) -> None:
    """A graph lacks what NumPy or a raw kernel wrote to a tensor, so no verdict would hold."""
    negligible = 8 * outline.epsilon * max((norm for norm, _ in outline.norms.values()), default=0)
    for probe, (norm, context) in outline.norms.items():
        found = norm_of(values[Probe(outline.rank, probe)])
        if abs(found - norm) > tolerance * max(found, norm) + negligible:
            raise Limit(
                f"the graph of rank {outline.rank} does not reproduce the value that the script "
                f"had at {outline.places[context].line()}: something wrote to a tensor behind "
                "PyTorch's dispatcher",
                "wrap NumPy code and raw kernels in `torch.library.custom_op`",
            )
