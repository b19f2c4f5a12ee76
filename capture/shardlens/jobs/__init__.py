"""The jobs that the worker runs, side by side."""

from __future__ import annotations

import importlib

from shardlens.request import Request, Send

JOBS = {
    "record": "shardlens.record.session",
    "dynamo": "shardlens.jobs.dynamo.job",
    "export": "shardlens.jobs.export.job",
}


def prepare() -> None:
    """Does, once and before any fork, the work that every run would repeat."""
    from shardlens.patching.holders import holders
    from shardlens.worker.warm.decisions import remember_decisions
    from shardlens.worker.warm.fsdp_set_up import skip_other_ranks
    from shardlens.worker.warm.imports import import_ahead

    import_ahead()
    for job in ("record", "dynamo"):
        importlib.import_module(JOBS[job])
    remember_decisions()
    skip_other_ranks()
    holders.catch_up()


def run(request: Request, send: Send) -> None:
    """Runs a job in this process, which is of no further use afterwards."""
    importlib.import_module(JOBS[request.job]).run(request, send)
