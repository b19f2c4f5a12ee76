"""The `record` job, and the rank that only keeps another job's rank company."""

from __future__ import annotations

from shardlens.jobs.check.preview import Preview
from shardlens.jobs.check.scout import scout
from shardlens.jobs.check.shared_start import SharedStart
from shardlens.record.session import Session
from shardlens.request import Request, Send, Siblings, Snapshots


def run(
    request: Request,
    send: Send,
    snapshots: Snapshots | None = None,
    siblings: Siblings | None = None,
) -> None:
    """Records the script and sends its whole trace. A companion's is of no interest."""
    is_companion = request.job == "companion"
    if request.options.get("scout"):
        return scout(request, send)
    preview = snapshots and Preview(send, snapshots)
    start = siblings and SharedStart(send, siblings)
    if forking := preview or start:
        send = forking.send
    session = Session(request, (lambda _: None) if is_companion else send)
    if preview:
        preview.follow(session)
    session.record_everything(see_values=not is_companion)
    session.finish(session.run_script(start.begin if start else None))
