"""The `record` job, and the rank that only keeps another job's rank company."""

from __future__ import annotations

from shardlens.record.session import Session
from shardlens.request import Request, Send


def run(request: Request, send: Send) -> None:
    """Records the script and sends its whole trace. A companion's is of no interest."""
    is_companion = request.job == "companion"
    session = Session(request, (lambda _: None) if is_companion else send)
    session.record_everything(see_values=not is_companion)
    session.finish(session.run_script())
