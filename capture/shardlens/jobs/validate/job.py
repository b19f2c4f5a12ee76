"""The job `validate`. This process coordinates: it runs no user's code, and never uses CUDA."""

from __future__ import annotations

import gc
import os
import signal
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from shardlens.jobs.validate import build, native
from shardlens.jobs.validate.errors import Limit
from shardlens.jobs.validate.exported_oracle import judge_exported
from shardlens.jobs.validate.launcher import Launcher
from shardlens.jobs.validate.processes import Processes
from shardlens.jobs.validate.rendezvous import Captured, Mismatch, RankFailed
from shardlens.jobs.validate.report import Report
from shardlens.jobs.validate.validation import Validation
from shardlens.request import Request, Send


def run(request: Request, send: Send) -> None:
    # The ranks' outlines are many small objects, none of them garbage.
    gc.disable()
    report = Report(request, send)

    def time_out(*_: object) -> None:
        raise Limit(
            f"the validation did not end within {request.timeout:g} s; it was {report.activity}",
            "raise the target's `timeout`, or select a smaller model with `validate-args`",
        )

    signal.signal(signal.SIGALRM, time_out)
    ending = "finished"
    try:
        _load_backend(request, report)
        with Processes() as processes:
            if request.options.get("torchrun"):
                report.progress("waiting for torchrun's other ranks", 0.08)
            launcher = Launcher(request, processes)
            if launcher.torchrun and launcher.torchrun.rank > 0:
                launcher.lend_processes()
            else:
                _validate(launcher, request, report)
    except Limit as limit:
        report.fact("limit", message=limit.message, help=limit.help)
        ending = "stopped"
    except Mismatch as mismatch:
        report.texts |= mismatch.texts
        report.fact("mismatch", mismatch.place.stack, message=str(mismatch))
    except RankFailed as failure:
        fact = dict(failure.outline.facts[0])
        kind, stack = fact.pop("kind"), fact.pop("stack")
        report.texts |= failure.outline.texts
        report.fact(kind, stack, **fact, rank=failure.outline.rank)
        ending = "stopped" if kind == "limit" else "raised"
    report.end(ending)


def _load_backend(request: Request, report: Report) -> None:
    cache = request.options.get("cache") or Path(tempfile.gettempdir(), f"shardlens-{os.getuid()}")
    message = f"building the backend for torch {torch.__version__} (only once)"
    native.load(build.library(Path(cache), lambda: report.progress(message, 0.05)))


def _validate(launcher: Launcher, request: Request, report: Report) -> None:
    size = request.world_size

    def announce(message: str) -> Callable[[int], None]:
        report.progress(message, 0.1)
        return lambda done: report.progress(message, 0.1 + 0.6 * done / size)

    ranks = launcher.capture(announce("running the ranks with real numbers"))
    if not Validation(ranks, launcher, report).judge():
        return
    _end(ranks)
    if calls := max(rank.outline.dropouts for rank in ranks):
        ranks = launcher.capture(announce("running the ranks with dropout"), dropout=True)
        if not Validation(ranks, launcher, report).judge_replicas():
            return
        report.fact("dropout", calls=calls)
        _end(ranks)
    if launcher.options.exported:
        judge_exported(launcher, report, announce("exporting each rank's graph"))


def _end(ranks: list[Captured]) -> None:
    for rank in ranks:
        rank.process.end()
