"""A rank that runs the script up to its first backward pass, and lowers the exported graphs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import _disable_current_modes

from shardlens.jobs.export.failures import ExportFailure
from shardlens.jobs.export.finder import Finder
from shardlens.jobs.export.paths import DEFAULT_PATHS, JointGraph, export_joint, partition
from shardlens.jobs.export.places import Places
from shardlens.jobs.export.subject import Subject
from shardlens.jobs.validate import fx_graphs, randomness
from shardlens.jobs.validate.errors import Incomparable, first_line
from shardlens.jobs.validate.outline import Outline, Place
from shardlens.jobs.validate.ports import Expected, Ports
from shardlens.jobs.validate.program import Program
from shardlens.jobs.validate.rank import Rank
from shardlens.script.compiler import redirect_compile


class LoweredGraph(NamedTuple):
    name: str
    program: Program
    outline: Outline
    probes: list[int]
    """One for each expected value."""


class Exported(NamedTuple):
    subject: str
    place: Place
    expected: list[Expected]
    graphs: list[LoweredGraph]


class _Done(BaseException):
    """Ends the script."""


class ExportingRank(Rank):
    _exported: Exported | Incomparable | None = None

    def capture(self) -> tuple[Outline, Program]:
        session = self._session
        self._take_device()
        session.instrument(see_values=False)
        redirect_compile(session.details, lambda model, _: model)
        self._observer.install(session.simulation.patches)
        randomness.draw_factories_in_full(session.details)
        model = self._role.request.options.get("model", "")
        finder = Finder(session, model, self._lower_and_stop)
        error = session.run_script()
        if error is None:
            with self._recording():
                self._lower(finder.choose(None))
        return self._finish(None if isinstance(error, _Done) else error)

    def exported(self) -> Exported:
        if not isinstance(self._exported, Exported):
            raise self._exported or Incomparable("the script ends before it calls its model")
        return self._exported

    def _lower_and_stop(self, found: Subject | ExportFailure) -> None:
        self._lower(found)
        raise _Done

    def _lower(self, found: Subject | ExportFailure) -> None:
        self._session.details.undo()
        try:
            if isinstance(found, ExportFailure):
                raise Incomparable(found.message)
            self._exported = self._lower_subject(found)
        except Incomparable as error:
            self._exported = error

    def _lower_subject(self, subject: Subject) -> Exported:
        joint = self._while_paused(lambda: self._export(subject))
        draws = torch.Tag.nondeterministic_seeded
        for node in joint.module.graph.nodes:
            if draws in getattr(node.target, "tags", ()) and "attention" not in str(node.target):
                raise Incomparable(f"it draws random numbers (`{node.target}`)")
        ports = Ports(joint, subject)

        def lower(name: str, run: Callable[[], list[Any]]) -> LoweredGraph:
            self._observer.start_again(self._role.request.rank)
            lineage = self._observer.lineage
            with torch.no_grad():
                results = run()
                parts = [[results[p] for p in each.positions] for each in ports.expected]
                probes = [lineage.hold(sum(rest, first)).probe for first, *rest in parts]
            precision = Outline(0, epsilon=self._outline().epsilon, terms=lineage.outline.terms)
            return LoweredGraph(name, lineage.builder.program(), precision, probes)

        def whole(order: fx_graphs.RunOrder) -> Callable[[], list[Any]]:
            return lambda: fx_graphs.run_graph(joint.module, ports.inputs, order)

        graphs = [lower("the joint graph", whole([]))]
        if order := self._role.order:
            name = f"the joint graph after the {self._role.request.options['pass_name']} pass"
            graphs.append(lower(name, whole(order)))
        if joint.has_backward:
            count = joint.forward_outputs
            forward, backward = self._while_paused(lambda: partition(joint))
            parts = (forward, backward, count, ports.inputs)
            graphs.append(lower("the partitioned graph", lambda: fx_graphs.run_partitioned(*parts)))
        self._observer.start_again(self._role.request.rank)
        place = Place(self._places.stack(subject.frame), phase="forward")
        return Exported(subject.name, place, ports.expected, graphs)

    def _export(self, subject: Subject) -> JointGraph:
        places, reason = Places(self._session.recorder, subject), "it has no backward"
        for path in DEFAULT_PATHS:
            try:
                joint = export_joint(subject, path, places)
            except Exception as error:
                reason = f"torch cannot export it: {first_line(error)}"
                continue
            if joint.has_backward or not subject.needs_backward:
                return joint
        raise Incomparable(reason)

    def _while_paused(self, work: Callable[[], Any]) -> Any:
        self._session.recorder.paused += 1
        try:
            with _disable_current_modes():
                return work()
        finally:
            self._session.recorder.paused -= 1
