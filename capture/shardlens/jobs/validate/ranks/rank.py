"""A rank's process: it runs the user's script, and then serves the coordinator."""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from shardlens import guard
from shardlens.cluster.link import Link
from shardlens.jobs.validate.backend.calls import object_argument, spell_call
from shardlens.jobs.validate.backend.lowering import Probe, Supplement, lower
from shardlens.jobs.validate.backend.numbers import as_json
from shardlens.jobs.validate.backend.program import Call, Program
from shardlens.jobs.validate.backend.runner import Runner
from shardlens.jobs.validate.errors import is_own_fault, own_fault
from shardlens.jobs.validate.ranks import degrees
from shardlens.jobs.validate.ranks.memory import Budget
from shardlens.jobs.validate.recording import one_rank, randomness
from shardlens.jobs.validate.recording.given import Given
from shardlens.jobs.validate.recording.observer import Observer
from shardlens.jobs.validate.recording.parameters import Parameters
from shardlens.jobs.validate.recording.top_level import TopLevelModules
from shardlens.jobs.validate.references import modules
from shardlens.jobs.validate.references.fx_graphs import RunOrder
from shardlens.jobs.validate.references.unsharding import Journal
from shardlens.record.session import Session
from shardlens.record.shared_start import SharedStart
from shardlens.request import Request, Siblings

Fields = dict[str, Any]


class Role(NamedTuple):
    """How a process runs the script."""

    kind: str
    """The server's `RunKind` ("plain", "with_dropout", "exported", "alone"), or "estimate"."""
    memory: int
    order: RunOrder | None
    """Of the exported graph, after a pass."""
    library: str = ""
    """The backend's."""
    device: str = "cpu"
    """Takes the place of the script's GPUs."""
    shares_gpu: bool = False
    degrees_of_one: bool = False


class Rank:
    """The coordinator calls the public methods, and those of the `Runner`, by name."""

    def __init__(self, request: Request, role: Role, matcher: Link) -> None:
        self._request = request
        self._role = role
        self._is_alone = role.kind == "alone"
        self._budget = Budget(role.memory, 1 if self._is_alone else request.world_size)
        observer = self._observer = Observer(self._budget)
        self._session = Session(request, observer.tables.add, observer, role.device)
        observer.attach(self._session.recorder)
        self._peers = self._session.simulation.peers
        self._peers.reconnect(one_rank.AloneLink(request) if self._is_alone else matcher)
        self._journal = Journal(self._session.writer)
        self._modules = TopLevelModules(observer, self._session.recorder, self._journal)
        self._parameters = Parameters(observer, self._session.recorder, self._modules)
        self._is_shrunk = self._is_alone and request.world_size > 1
        self._runner = Runner(request, role.device)
        self._programs: list[Supplement] = []
        self._reference: modules.ReferenceRun | None = None
        self._dropouts = 0
        self._records_sent = 0

    def take(self, given: Given) -> None:
        self._observer.given = given

    def record(self, siblings: Siblings | None) -> Fields:
        """Returns the server's `Recording`."""
        session = self._session
        self._take_device()
        session.record_everything(see_values=False)
        patches = session.details
        for part in (self._journal, self._modules, self._parameters):
            part.install(patches)
        randomness.draw_factories_in_full(patches)
        if self._role.kind != "with_dropout":
            randomness.switch_dropout_off(patches, self._count_dropout)
        if self._is_alone:
            one_rank.shrink_meshes(patches, self._note_shrinking)
        if self._role.degrees_of_one and session.simulation.code.instrumenter:
            session.simulation.code.instrumenter.change = degrees.rewrite_keywords
            degrees.rewrite_json(patches)
        self._budget.watch_parameters()
        error = self._run_script(siblings)
        self._modules.end_step()
        step = {"parameters": self._parameters.describe(), "is_shrunk": self._is_shrunk}
        return self._finish(error) | self._modules.describe() | step

    def serve(self, name: str, arguments: tuple[Any, ...]) -> Any:
        return (getattr(self, name, None) or getattr(self._runner, name))(*arguments)

    def lower(
        self, program: int, rank: int, probes: list[Probe]
    ) -> tuple[Program, dict[int, Call]]:
        """Also spells the calls that were made on DTensors, by their ids."""
        tables = self._observer.tables
        entered = {record[1] for record in tables["op"] if record[0] == "enter"}
        records = {call: tables["call"][call][1] for call in entered}
        calls = {
            call: spell_call(record)
            for call, record in records.items()
            if record["kind"] != "boundary" and object_argument(record) is None
        }
        return lower(rank, tables, self._programs[program], probes), calls

    def reference_forward(
        self, position: int, kind: str, calls: list[tuple[modules.Tensors, list[torch.Tensor]]]
    ) -> list[list[modules.Shown]]:
        """`kind` is "module", "script_module" or "function". Members come when they change."""
        followed = list(self._modules.followed.values())[position]
        self._observer.end_program()
        self._is_alone = True
        with self._recording():
            module = followed.module
            if kind == "module":
                module = modules.unshard(followed, self._journal)
            elif kind == "function":
                name = self._request.options["reference"]
                module = modules.build_named(name, followed, list(calls[0][0]))
            sharded = kind == "script_module"
            run = self._reference = modules.ReferenceRun(module, followed, self._observer, sharded)
            return [run.forward(index, *call, self._journal) for index, call in enumerate(calls)]

    def reference_backward(
        self, tangents: list[dict[int, torch.Tensor]]
    ) -> tuple[dict[str, modules.Shown], Fields]:
        """Returns the gradients, and the reference's recording."""
        assert self._reference
        with self._recording():
            gradients = self._reference.backward(tangents)
        return gradients, self._describe()

    def _run_script(self, siblings: Siblings | None) -> BaseException | None:
        begin = SharedStart(siblings, self._become).begin if siblings else None
        error = self._session.run_script(begin)
        guard.diverge()
        return error

    def _become(self, request: Request | None) -> None:
        if request:
            self._request, self._role = request, Role(**request.options["role"])
            self._runner = Runner(request, self._role.device)
            self._observer.tables["begin"][0][1]["rank"] = request.rank

    def _count_dropout(self) -> None:
        self._dropouts += 1

    def _note_shrinking(self) -> None:
        self._is_shrunk = True

    def _take_device(self) -> None:
        if self._role.device != "cpu":
            self._runner.take_gpu(self._session.simulation.patches, self._role.shares_gpu)

    def _finish(self, error: BaseException | None) -> Fields:
        # The server goes on without a run of these kinds if the script fails in it.
        if error and self._role.kind in ("alone", "exported") and is_own_fault(error):
            raise own_fault(error)
        self._peers.reconnect(one_rank.AloneLink(self._request))
        self._session.finish(error)
        failed = self._observer.tables["end"][0][1] != "finished"
        witnesses = as_json(self._observer.witnesses)
        fields = {"failed": failed, "too_large": self._budget.exceeded, "witnesses": witnesses}
        return self._describe() | fields | {"is_small": self._budget.is_small}

    def _end_program(self) -> Fields:
        ended = self._observer.end_program()
        self._programs.append(ended)
        ops = (ended.first_op, ended.end_op)
        return {"program": len(self._programs) - 1, "ops": ops, "is_alone": self._is_alone}

    def _describe(self) -> Fields:
        """Ends a program. Of the trace, it gives the records that the server has not had."""
        observer, on_gpu = self._observer, self._role.device != "cpu"
        program = self._end_program()
        self._session.writer.flush()
        records = observer.tables.records[self._records_sent :]
        self._records_sent += len(records)
        calls = enumerate(object_argument(record) for _, record in observer.tables["call"])
        return program | {
            "records": json.dumps(records, separators=(",", ":"), check_circular=False),
            "mesh_ranks": list(observer.mesh_ranks.items()),
            "norm_orders": observer.norm_orders,
            "masks": list(observer.masks.items()),
            "object_arguments": [(call, kind) for call, kind in calls if kind is not None],
            "none_results": list(observer.none_results.items()),
            "handled_ops": observer.handled_ops,
            "parallelizing": self._journal.op_ranges,
            "on_gpu": on_gpu,
            "allows_tf32": on_gpu and torch.backends.cuda.matmul.fp32_precision == "tf32",
            "dropouts": self._dropouts,
            "derailed": self._peers.is_derailed,
            "got_made_up": observer.got_made_up or self._peers.guessed_objects,
        }

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """After the script's end."""
        session = self._session
        session.simulation.steps.wanted = sys.maxsize
        session.recorder.paused -= 1
        try:
            with session.recorder:
                yield
        finally:
            session.recorder.paused += 1
