"""The job `validate`: answers the server's questions (docs/protocol.md, "Validation").

This process runs no user's code, and never uses CUDA.
"""

from __future__ import annotations

import gc
import json
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from shardlens.jobs.validate.backend import build, native
from shardlens.jobs.validate.backend.execution import Member, execute
from shardlens.jobs.validate.backend.numbers import Batches, Numbers, as_json
from shardlens.jobs.validate.errors import Incomparable, Limit, own_fault
from shardlens.jobs.validate.ranks.launcher import Launcher
from shardlens.jobs.validate.ranks.processes import Process
from shardlens.jobs.validate.recording.given import GivenMemory, GivenResult
from shardlens.record.writer import Writer
from shardlens.request import Record, Request, Send

Fields = dict[str, Any]
Amend = Callable[[list[Record]], list[Record]]
"""Lets the guard take the blame for what it refused."""


def serve(request: Request, send: Send, reply: Callable[[Fields], Fields], amend: Amend) -> None:
    """`reply` gives the server an answer, the first one empty, and returns its next question."""
    # Programs are many small objects, none of them garbage.
    gc.disable()
    writer = Writer(send)
    begin = {"rank": 0, "world_size": request.world_size, "torch": str(torch.__version__)}
    writer.write("begin", begin)
    activity = "starting"

    def progress(message: str, fraction: float) -> None:
        nonlocal activity
        activity = message
        writer.fact("progress", message=message, fraction=fraction)
        writer.mark("step")

    def time_out(*_: object) -> None:
        raise Limit(
            f"the validation did not end within {request.timeout:g} s; it was {activity}",
            "raise the target's `timeout`, or select a smaller model with `validate-args`",
        )

    signal.signal(signal.SIGALRM, time_out)
    ending = "finished"
    try:
        library = _load_backend(request, progress)
        if request.options.get("torchrun"):
            progress("waiting for torchrun's other ranks", 0.08)
        launcher = Launcher(request, library)
        if launcher.torchrun and launcher.torchrun.rank > 0:
            launcher.lend_processes()
        else:
            Answers(launcher, amend).give(reply, progress)
    except Exception as error:
        limit = own_fault(error)
        writer.fact("limit", message=limit.message, help=limit.help)
        ending = "stopped"
    writer.write("end", ending)
    writer.flush()


class Answers:
    """A method for each question that `Backend` in `server/analysis/validation/backend.h` has."""

    def __init__(self, launcher: Launcher, amend: Amend) -> None:
        self.batches = Batches()
        self._launcher = launcher
        self._amend = amend
        self._programs: list[Member] = []

    def give(
        self, reply: Callable[[Fields], Fields], progress: Callable[[str, float], None]
    ) -> None:
        answer: Fields = {}
        while (name := (question := reply(answer)).pop("question")) != "finish":
            method: Callable[..., Any] = progress if name == "progress" else getattr(self, name)
            try:
                answer = {"value": as_json(method(**question))}
            except Incomparable as error:
                answer = {"incomparable": str(error)}

    def record(
        self, kind: str, world_size: int, results: list[Fields], memories: list[Fields]
    ) -> list[Fields]:
        def with_numbers(fields: Fields) -> Fields:
            return fields | {"numbers": self.batches.compute(fields["numbers"])}

        given = (
            [GivenResult(**with_numbers(each)) for each in results],
            [GivenMemory(**with_numbers(each)) for each in memories],
        )
        ranks = self._launcher.record(kind, world_size, given)
        for _, recording in ranks:
            if recording.pop("failed"):
                recording["records"] = json.dumps(self._amend(json.loads(recording["records"])))
        return [self._number(*rank) for rank in ranks]

    def end_runs(self) -> None:
        for member in self._programs:
            member.process.end()
        self.batches = Batches()

    def execute(self, programs: list[int], **plan: Any) -> Fields:
        members = [self._programs[program] for program in programs]
        backend, store = self._launcher.options.backend, self._launcher.store()
        executed, operations = execute(members, backend, store, **plan)
        return {
            "batch": self.batches.add(executed.values),
            "measurements": executed.measurements,
            "operations": operations,
            "peak_bytes": max(executed.peak_bytes),
        }

    def release(self, batch: int) -> None:
        self.batches.release(batch)

    def compare(
        self, found: Numbers, expected: Numbers, epsilon: float, terms: int, disturbed: list[Any]
    ) -> native.Comparison:
        one, other, *variants = map(self.batches.compute, [found, expected, *disturbed])
        return native.compare(one, other, epsilon, terms, variants)

    def tolerance(self, epsilon: float, terms: int) -> float:
        return native.compare(torch.ones(1), torch.ones(1), epsilon, terms).tolerance

    def replicas_agree(self, assembled: Numbers) -> bool:
        return self.batches.replicas_agree(assembled)

    def first_equals(self, tensors: list[Numbers]) -> list[int]:
        return self.batches.first_equals(tensors)

    def magnitudes(self, tensors: list[Numbers]) -> list[tuple[float, float]]:
        return self.batches.magnitudes(tensors)

    def reference_forward(
        self, program: int, module: int, kind: str, calls: list[Fields]
    ) -> list[list[Fields]]:
        compute = self.batches.compute
        given = [
            ({name: compute(each) for name, each in c["members"]}, list(map(compute, c["inputs"])))
            for c in calls
        ]
        outputs = self._programs[program].process.call("reference_forward", module, kind, given)
        return [list(map(self._keep, shown)) for shown in outputs]

    def reference_backward(self, program: int, tangents: list[list[Any]]) -> Fields:
        given = [{at: self.batches.compute(each) for at, each in call} for call in tangents]
        process = self._programs[program].process
        gradients, recording = process.call("reference_backward", given)
        named = [(name, self._keep(shown)) for name, shown in gradients.items()]
        return {"gradients": named, "recording": self._number(process, recording)}

    def exported(self, program: int) -> Fields:
        process = self._programs[program].process
        exported: Fields = process.call("exported")
        exported["results"] = list(map(self._keep, exported["results"]))
        exported["graphs"] = [self._number(process, graph) for graph in exported["graphs"]]
        return exported

    def _number(self, process: Process, fields: Fields) -> Fields:
        """Gives a program, which its process has numbered, a number among those of all."""
        member = Member(process, fields["program"], len(self._programs), fields.pop("is_alone"))
        self._programs.append(member)
        return fields | {"program": member.number}

    def _keep(self, shown: Fields) -> Fields:
        tensor = shown.pop("tensor")
        return shown | {"batch": self.batches.add([tensor]), "shape": tensor.shape}


def _load_backend(request: Request, progress: Callable[[str, float], None]) -> Path:
    cache = request.options.get("cache") or Path(tempfile.gettempdir(), f"shardlens-{os.getuid()}")
    message = f"building the backend for torch {torch.__version__} (only once)"
    library = build.library(Path(cache), lambda: progress(message, 0.05))
    native.load(library)
    return library
