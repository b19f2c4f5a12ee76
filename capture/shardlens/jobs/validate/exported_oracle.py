"""Executes the exported graphs. On each rank they must give what eager PyTorch gives."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch

from shardlens.jobs.validate import native
from shardlens.jobs.validate.errors import Incomparable
from shardlens.jobs.validate.execution import Execution
from shardlens.jobs.validate.exporting_rank import Exported
from shardlens.jobs.validate.launcher import Launcher
from shardlens.jobs.validate.matching import DISTURBED_RUNS
from shardlens.jobs.validate.processes import Process
from shardlens.jobs.validate.program import Outcome, Probe
from shardlens.jobs.validate.rendezvous import Mismatch, RankFailed
from shardlens.jobs.validate.report import Divergence, Gap, Report


def judge_exported(launcher: Launcher, report: Report, on_rank_done: Callable[[int], None]) -> None:
    try:
        processes = [rank.process for rank in launcher.capture(on_rank_done, exported=True)]
        ranks = [process.call("exported") for process in processes]
        if len({len(rank.graphs) for rank in ranks}) > 1:
            raise Incomparable("only some ranks have a backward")
    except (Incomparable, Mismatch, RankFailed) as error:
        reason = error.clause() if isinstance(error, RankFailed) else str(error)
        report.gap(Gap("the exported graph", reason))
        return
    if launcher.options.pass_name and not any("pass" in graph.name for graph in ranks[0].graphs):
        report.gap(Gap("the pass", "`shardlens graph --source exported` gives no graph"))
    for index in range(len(ranks[0].graphs)):
        if not _judge_graph(ranks, index, processes, launcher, report):
            return


def _judge_graph(
    ranks: list[Exported], index: int, processes: list[Process], launcher: Launcher, report: Report
) -> bool:
    """Returns whether nothing diverged."""
    options, graphs = launcher.options, [rank.graphs[index] for rank in ranks]
    name = graphs[0].name
    report.progress(f"executing {name}", 0.8)
    programs = [graph.program for graph in graphs]
    probes = [Probe(rank, probe) for rank, graph in enumerate(graphs) for probe in graph.probes]
    execution = Execution(processes, programs, options.backend, launcher.store())
    executed = execution.run([], probes)
    report.fact("execution", **execution.describe(executed), graph=name, device=options.device)

    @functools.cache
    def disturbed() -> list[native.Values]:
        return [processes[0].call("disturb", programs, probes) for _ in range(DISTURBED_RUNS)]

    def shifted(probe: Probe, expected: torch.Tensor) -> list[torch.Tensor]:
        return [expected + (run[probe] - executed.values[probe]) for run in disturbed()]

    counts, largest, undecided = [0, 0], 0.0, ""
    wanted = [(rank, each) for rank in ranks for each in rank.expected]
    for probe, (rank, each) in zip(probes, wanted, strict=True):
        found, outline = executed.values[probe], graphs[probe.rank].outline
        if found.shape != each.value.shape:
            undecided = each.subject
            continue
        comparison = native.compare(found, each.value, outline.epsilon, outline.terms)
        if comparison.outcome == Outcome.DIFFERS and found.is_floating_point():
            variants = shifted(probe, each.value)
            comparison = native.compare(found, each.value, outline.epsilon, outline.terms, variants)
        if comparison.outcome == Outcome.DIFFERS:
            details = {"reference": "eager", "subject": f"{each.subject} in {name}"}
            report.divergence(
                Divergence("exported", rank.place, probe.rank, comparison, "", details)
            )
            return False
        if comparison.outcome == Outcome.UNDECIDED:
            undecided = each.subject
        else:
            counts[each.gradient] += 1
            largest = max(largest, comparison.error)
    totals = {"values": counts[0], "gradients": counts[1], "error": largest}
    report.fact("compared", oracle="exported", reference="eager", subject=name, **totals)
    if undecided:
        reason = "it is laid out otherwise in eager PyTorch, or no larger than its rounding error"
        report.gap(Gap(f"{undecided} in {name}", reason, ranks[0].place))
    return True
