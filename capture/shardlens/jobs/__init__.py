"""The jobs that the worker runs, side by side."""

from __future__ import annotations

import importlib

from shardlens.request import End, Request, Send, Siblings, Snapshots

JOBS = {
    "record": "shardlens.jobs.check.job",
    "companion": "shardlens.jobs.check.job",
    "dynamo": "shardlens.jobs.dynamo.job",
    "export": "shardlens.jobs.export.job",
    "validated_rank": "shardlens.jobs.validate.ranks.job",
}


def prepare(*others: str) -> None:
    """Imports the jobs that every capture runs, and these."""
    for job in ("record", "dynamo", *others):
        importlib.import_module(JOBS[job])


def run(request: Request, send: Send, **means: Snapshots | Siblings | End) -> None:
    """Runs a job in this process, which is of no further use afterwards. Some take `means`."""
    job = importlib.import_module(JOBS[request.job])
    job.run(request, send, **means)
