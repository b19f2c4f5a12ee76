"""The job `validate`. This process coordinates: it runs no code of the user's, and never uses CUDA."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

import torch

from shardlens.execute import build, native
from shardlens.execute.errors import Limit
from shardlens.execute.launcher import Launcher
from shardlens.execute.processes import Processes
from shardlens.execute.rendezvous import Captured, Mismatch, RankFailed
from shardlens.execute.report import Report
from shardlens.execute.validation import Validation
from shardlens.request import Request, Send


def run(request: Request, send: Send) -> None:
    # A pool of threads would not survive the forks.
    torch.set_num_threads(1)
    report = Report(request, send)
    ending = "finished"
    try:
        load_backend(request, report)
        with Processes() as processes:
            _validate(Launcher(request, processes), request, report)
    except Limit as limit:
        report.fact("limit", message=limit.message, help=limit.help)
        ending = "stopped"
    except Mismatch as mismatch:
        report.texts |= mismatch.texts
        report.fact("mismatch", mismatch.place.stack, message=str(mismatch))
    except RankFailed as failure:
        fact = failure.outline.facts[0]
        report.texts |= failure.outline.texts
        report.fact(**fact, rank=failure.outline.rank)
        ending = "stopped" if fact["kind"] == "limit" else "raised"
    report.end(ending)


def load_backend(request: Request, report: Report) -> None:
    cache = request.options.get("cache") or Path(tempfile.gettempdir(), f"shardlens-{os.getuid()}")
    message = f"building the backend for torch {torch.__version__} (only once)"
    native.load(build.library(Path(cache), lambda: report.progress(message, 0.05)))


def _validate(launcher: Launcher, request: Request, report: Report) -> None:
    def capture(dropout: bool) -> list[Captured]:
        size = request.world_size
        message = f"running {size} ranks with {'dropout' if dropout else 'real numbers'}"
        report.progress(message, 0.1)
        return launcher.capture(
            dropout, lambda done: report.progress(message, 0.1 + 0.6 * done / size)
        )

    ranks = capture(dropout=False)
    agrees = Validation(ranks, launcher, report).judge()
    if agrees and (calls := max(rank.outline.dropouts for rank in ranks)):
        for rank in ranks:
            rank.process.end()
        if Validation(capture(dropout=True), launcher, report).judge_replicas():
            report.fact("dropout", calls=calls)
