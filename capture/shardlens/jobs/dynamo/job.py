"""The `dynamo` job: runs the script under Dynamo and reports where it cannot trace."""

from __future__ import annotations

import os

import torch

from shardlens.cuda.missing_triton import hide_launches_from_dynamo
from shardlens.jobs.dynamo.breaks import Breaks
from shardlens.jobs.dynamo.regions import CompiledRegions
from shardlens.patching.dynamo_frames import hide_from_dynamo
from shardlens.record.session import Session
from shardlens.request import Record, Request, Send
from shardlens.script.steps import StepsDone

_KEPT = {"begin", "file", "range", "frame", "fact", "mark", "end"}


def run(request: Request, send: Send) -> None:
    def send_facts(records: list[Record]) -> None:
        """The ops of compiled code have no places worth showing."""
        kept = [record for record in records if record[0] in _KEPT]
        for record in kept:
            if record[0] == "fact":
                record[1].pop("op", None)
        if kept:
            send(kept)

    session = Session(request, send_facts)
    session.recorder.log.has_places = False
    session.instrument(see_values=False)
    # A failure of Dynamo itself is reported as a skipped frame, and the rest is still found.
    session.simulation.patches.set("torch._dynamo.config:suppress_errors", True)
    # Under a frame that runs eagerly, Dynamo would compile torch's layers and hooks one by one.
    # They hold none of the user's code, and an embedding's mask does not survive half a trace.
    for package in (torch.distributed, torch.nn):
        folder = os.path.join(os.path.dirname(package.__file__), "")
        hide_from_dynamo(session.simulation.patches, folder)
    hide_launches_from_dynamo(session.simulation.patches)
    regions = CompiledRegions(session)
    Breaks(session, regions)
    error = session.run_script()
    session.finish(None if isinstance(error, StepsDone) else error)
