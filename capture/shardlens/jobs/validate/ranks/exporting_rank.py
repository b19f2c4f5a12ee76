"""A rank that runs the script up to its first backward pass, and then its exported graphs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

from shardlens.jobs.export.failures import ExportFailure
from shardlens.jobs.export.finder import Finder
from shardlens.jobs.export.paths import DEFAULT_PATHS, JointGraph, export_joint, partition
from shardlens.jobs.export.places import Places
from shardlens.jobs.export.subject import Subject
from shardlens.jobs.validate.errors import Incomparable, first_line, is_own_fault, own_code
from shardlens.jobs.validate.ranks.rank import Fields, Rank
from shardlens.jobs.validate.recording import randomness
from shardlens.jobs.validate.references import fx_graphs
from shardlens.jobs.validate.references.eager import EagerRun
from shardlens.jobs.validate.references.modules import users_code
from shardlens.request import Siblings
from shardlens.script.compiler import redirect_compile
from shardlens.tensors.operators import Operator


class _Done(BaseException):
    """Ends the script."""


class ExportingRank(Rank):
    _exported: Fields | Incomparable | None = None

    def record(self, siblings: Siblings | None) -> Fields:
        session = self._session
        self._take_device()
        session.instrument(see_values=False)
        redirect_compile(session.details, lambda model, _: model)
        randomness.draw_factories_in_full(session.details)
        model = self._request.options.get("model", "")
        finder = Finder(session, model, self._run_and_stop)
        error = self._run_script(siblings)
        if error is None:
            with self._recording():
                self._run(finder.choose(None))
        return self._finish(None if isinstance(error, _Done) else error)

    def exported(self) -> Fields:
        """Returns the server's `Exported`."""
        if not isinstance(self._exported, dict):
            raise self._exported or Incomparable("the script ends before it calls its model")
        return self._exported

    def _run_and_stop(self, found: Subject | ExportFailure) -> None:
        self._run(found)
        raise _Done

    def _run(self, found: Subject | ExportFailure) -> None:
        self._session.details.undo()
        with own_code:
            try:
                if isinstance(found, ExportFailure):
                    raise Incomparable(found.message)
                self._exported = self._run_graphs(found)
            except Incomparable as error:
                self._exported = error

    def _run_graphs(self, subject: Subject) -> Fields:
        with self._paused():
            joint = self._export(subject)
        for node in joint.module.graph.nodes:
            is_operator = isinstance(node.target, torch._ops.OpOverload)
            if is_operator and Operator(node.target, None).kind == "random":
                raise Incomparable(f"it draws random numbers (`{node.target}`)")
        eager, observer = EagerRun(joint, subject), self._observer
        results = [
            {"name": name, "is_gradient": is_gradient, "tensor": observer.copy_of(value)}
            for name, is_gradient, _, value in eager.expected
        ]

        def record(kind: str, run: Callable[[], list[Any]]) -> Fields:
            observer.end_program()
            with torch.no_grad():
                with users_code():
                    found = run()
                parts = [[found[at] for at in each.positions] for each in eager.expected]
                moments = [observer.moment(sum(rest, first)) for first, *rest in parts]
            return self._end_program() | {"kind": kind, "results": moments}

        def whole(order: fx_graphs.RunOrder) -> Callable[[], list[Any]]:
            return lambda: fx_graphs.run_graph(joint.module, eager.inputs, order)

        graphs = [record("joint", whole([]))]
        if order := self._role.order:
            graphs.append(record("after_pass", whole(order)))
        if joint.has_backward:
            count = joint.forward_outputs
            with self._paused(), users_code():
                forward, backward = partition(joint)
            parts = (forward, backward, count, eager.inputs)
            graphs.append(record("partitioned", lambda: fx_graphs.run_partitioned(*parts)))
        return {"frame": subject.frame, "results": results, "graphs": graphs}

    def _export(self, subject: Subject) -> JointGraph:
        places, reason = Places(self._session.recorder, subject), "it has no backward"
        for path in DEFAULT_PATHS:
            try:
                joint = export_joint(subject, path, places)
            except Exception as error:
                if is_own_fault(error):
                    raise
                reason = f"torch cannot export it: {first_line(error)}"
                continue
            if joint.has_backward or not subject.needs_backward:
                return joint
        raise Incomparable(reason)

    @contextlib.contextmanager
    def _paused(self) -> Iterator[None]:
        with self._session.recorder.pausing(), _disable_current_modes():
            yield
