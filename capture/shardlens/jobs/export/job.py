"""The `export` job: runs the script up to its first backward pass, and exports its model there."""

from __future__ import annotations

from torch.utils._python_dispatch import _disable_current_modes

from shardlens.jobs.export.failures import (
    ExportFailure,
    describe_failure,
    describe_missing_backward,
)
from shardlens.jobs.export.finder import Finder
from shardlens.jobs.export.graph_writer import GraphWriter
from shardlens.jobs.export.paths import DEFAULT_PATHS, JointGraph, export_joint, partition
from shardlens.jobs.export.places import Places
from shardlens.jobs.export.subject import Subject
from shardlens.record import machinery
from shardlens.record.session import Session
from shardlens.record.traced_graphs import await_traced_step
from shardlens.request import Record, Request, Send
from shardlens.script.compiler import redirect_compile

_OF_THE_EAGER_RUN = {
    "wait",
    "batch",
    "op",
    "enter",
    "leave",
    "storage",
    "value",
    "role",
    "gradient",
    "digest",
}


def run(request: Request, send: Send) -> None:
    """`request.options` may name the `model` to export and the one `path` to try."""
    _Job(request, send).run()


class _Done(BaseException):
    """Ends the script once its model has been exported."""


def _stop() -> None:
    raise _Done


class _Job:
    def __init__(self, request: Request, send: Send) -> None:
        self._send = send
        self._exporting = False
        path = request.options.get("path")
        self._paths = (path,) if path else DEFAULT_PATHS
        self._session = session = Session(request, self._send_kept)
        session.instrument(see_values=False)
        redirect_compile(session.details, lambda model, _: model)
        machinery.follow_meshes(session.details, session.recorder)
        self._finder = Finder(session, request.options.get("model", ""), self._export_and_stop)
        if not path and not request.options.get("model"):
            await_traced_step(session.details, session.recorder, _stop)

    def run(self) -> None:
        error = self._session.run_script()
        if not self._exporting and error is None:
            self._export(self._finder.choose(None))
        self._session.finish(None if isinstance(error, _Done) else error)

    def _send_kept(self, records: list[Record]) -> None:
        """Of the eager run only the tables stay that the graph shares with it."""
        dropped = {"resize"} if self._exporting else {"resize", *_OF_THE_EAGER_RUN}
        kept = [record for record in records if record[0] not in dropped]
        for record in kept:
            if record[0] == "fact":
                record[1].pop("op", None)
        if kept:
            self._send(kept)

    def _export_and_stop(self, found: Subject | ExportFailure) -> None:
        self._export(found)
        raise _Done

    def _export(self, found: Subject | ExportFailure) -> None:
        session = self._session
        session.recorder.paused += 1
        session.details.undo()
        if isinstance(found, Subject):
            session.recorder.modules.name_tree(found.module)
        session.writer.flush()
        self._exporting = True
        if isinstance(found, ExportFailure):
            self._report("", found)
            return
        places = Places(session.recorder, found)
        with _disable_current_modes():
            joint = self._try_paths(found, places)
            if joint is None:
                return
            try:
                self._write(joint, found, places)
            except Exception as error:
                reason = describe_failure(error, places).message
                message = f"shardlens cannot read the graph that torch exported: {reason}"
                self._report(joint.path, ExportFailure(message, frame=places.call_site))

    def _try_paths(self, subject: Subject, places: Places) -> JointGraph | None:
        """The first graph with a backward, else the first graph at all."""
        forward_only = None
        for path in self._paths:
            try:
                joint = export_joint(subject, path, places)
            except Exception as error:
                self._report(path, describe_failure(error, places))
                continue
            if joint.has_backward:
                return joint
            forward_only = forward_only or joint
            if not subject.needs_backward:
                self._report("", describe_missing_backward(subject))
                break
            self._report(path, describe_missing_backward(subject))
        return forward_only

    def _write(self, joint: JointGraph, subject: Subject, places: Places) -> None:
        session = self._session
        writer = GraphWriter(session.recorder, joint, subject)
        writer.write_joint()
        notes = []
        checkpointed = joint.is_checkpointed
        if joint.has_sizes_from_data:
            notes.append("sizes that depend on data (u0, u1...) count as 0 bytes")
        if subject.left_out:
            notes.append(f"the step also trains {subject.left_out}, outside {subject.name}")
        if not joint.has_backward:
            notes.append(describe_missing_backward(subject).message)
        else:
            try:
                forward, backward = partition(joint, to_run=False)
            except Exception as error:
                reason = describe_failure(error, places).message
                notes.append(f"the min-cut partitioner failed, so autograd's cut stands: {reason}")
            else:
                writer.write_partitioned(forward, backward)
        writer.write_subgraphs()
        session.writer.fact(
            "exported",
            path=joint.path,
            subject=subject.name,
            backward=joint.has_backward,
            checkpointed=checkpointed,
            whole=not subject.left_out,
            notes=notes,
        )

    def _report(self, path: str, failure: ExportFailure) -> None:
        fields = {"message": failure.message, "help": failure.help}
        self._session.writer.fact("export_failure", path=path, frame=failure.frame, **fields)
        self._session.writer.flush()
