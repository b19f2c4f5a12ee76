"""Has the ranks' programs executed, in lockstep or by a process each."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from shardlens.jobs.validate import native
from shardlens.jobs.validate.process_groups import Store
from shardlens.jobs.validate.processes import Process, call_all
from shardlens.jobs.validate.program import Check, InstructionKind, Probe, Program


class Execution:
    """Rank 0's process runs all ranks in lockstep, and applies the oracles on any backend."""

    def __init__(
        self, processes: list[Process], programs: list[Program], backend: str, store: Store
    ) -> None:
        self._processes = processes
        self._programs = programs
        self._backend = backend
        self._lockstep = backend == "lockstep"
        self.cuda_graph = False
        if self._lockstep:
            processes[0].call("load", programs)
            return
        call_all(
            [(p, "load", ([program],)) for p, program in zip(processes, programs, strict=True)]
        )
        collectives = [collective for program in programs for collective in program.collectives]
        call_all([(process, "connect", (backend, store, collectives)) for process in processes])

    def run(self, checks: list[Check], kept: Iterable[Probe]) -> native.Executed:
        first, kept = self._processes[0], set(kept)
        if self._lockstep and not self.cuda_graph:
            return first.call("execute", checks, sorted(kept), False)
        judged = set(_probes_of(checks))
        wanted = sorted(kept | judged)
        shares = [wanted]
        if not self._lockstep:
            shares = [[p for p in wanted if p.rank == rank] for rank in range(len(self._processes))]
        parts = call_all(
            [
                (process, "execute", ([], share, self.cuda_graph))
                for process, share in zip(self._processes, shares, strict=False)
            ]
        )
        values = {probe: value for part in parts for probe, value in part.values.items()}
        shown = {probe: values[probe] for probe in sorted(judged, key=lambda p: p.number)}
        return native.Executed(
            {probe: values[probe] for probe in kept},
            first.call("judge", checks, shown) if checks else [],
            [peak for part in parts for peak in part.peak_bytes],
        )

    def describe(self, executed: native.Executed) -> dict[str, Any]:
        """Fields of the fact `execution`."""
        instructions = (i for program in self._programs for i in program.instructions)
        return {
            "backend": self._backend,
            "cuda_graph": self.cuda_graph,
            "ranks": len(self._programs),
            "operations": sum(i.kind != InstructionKind.PROBE for i in instructions),
            "peak_bytes": max(executed.peak_bytes),
        }


def _probes_of(checks: Sequence[Check]) -> Iterable[Probe]:
    for check in checks:
        for operand in [*check.inputs, *check.outputs]:
            yield from map(Probe, check.ranks, operand.probes)
