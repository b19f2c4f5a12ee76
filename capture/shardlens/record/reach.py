"""Reports the code that a run missed because it left a loop early."""

from __future__ import annotations

import builtins

from torch.compiler import is_dynamo_compiling

from shardlens.patching.patches import Patches
from shardlens.record.recorder import Recorder
from shardlens.script.instrument import REACH
from shardlens.script.instrumenter import Instrumenter, Site


class Reach:
    def __init__(self, patches: Patches, recorder: Recorder, instrumenter: Instrumenter) -> None:
        self._recorder = recorder
        self._instrumenter = instrumenter
        instrumenter.mark_branches = True
        self._left: set[int] = set()
        reached = self._reached = set[int]()

        def reach(site: int) -> None:
            if not is_dynamo_compiling():
                reached.add(site)

        patches.set_own(builtins, REACH, reach)

    def leave_loop(self, site: int) -> None:
        self._left.add(site)

    def has_reached(self, path: str, line: int) -> bool:
        sites = map(self._instrumenter.sites.__getitem__, self._reached)
        return any(site.line == line and site.path == path for site in sites)

    def report(self) -> None:
        """Writes a fact for each outermost branch that never ran."""
        inside = {site for loop in self._left for site in self._instrumenter.branches[loop]}
        missed = sorted(self._instrumenter.sites[site] for site in inside - self._reached)
        stacks = self._recorder.stacks
        for site in missed:
            if not any(_encloses(other, site) for other in missed):
                frame = stacks.frame(stacks.range(*site[:5]), "")
                self._recorder.writer.fact("unreached", frame=frame)


def _encloses(outer: Site, inner: Site) -> bool:
    within = outer[1:3] <= inner[1:3] and inner[3:5] <= outer[3:5]
    return within and outer.path == inner.path and outer != inner
