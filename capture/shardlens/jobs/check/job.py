"""The `record` job, and the rank that only keeps another job's rank company."""

from __future__ import annotations

from shardlens.jobs.check.preview import Preview
from shardlens.jobs.check.scout import scout
from shardlens.record.session import Session
from shardlens.record.shared_start import SharedStart
from shardlens.request import End, Record, Request, Send, Siblings, Snapshots


def run(
    request: Request,
    send: Send,
    snapshots: Snapshots | None = None,
    siblings: Siblings | None = None,
    end_scout: End | None = None,
) -> None:
    """Records the script and sends its whole trace. A companion's is of no interest."""
    is_companion = request.job == "companion"
    if end_scout:
        return scout(request, send, end_scout)
    preview = snapshots and Preview(send, snapshots)
    start = None
    if preview:
        send = preview.send
    elif siblings:
        backlog = _Backlog(send)
        send, start = backlog.send, SharedStart(siblings, backlog.hand_over)
    session = Session(request, (lambda _: None) if is_companion else send)
    if preview:
        preview.follow(session)
    session.record_everything(see_values=not is_companion)
    session.finish(session.run_script(start.begin if start else None))


class _Backlog:
    """What the first rank has sent for all, which each of its forks must send as its own."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._sent: list[Record] | None = []

    def send(self, records: list[Record]) -> None:
        if self._sent is not None:
            self._sent += records
        self._send(records)

    def hand_over(self, request: Request | None) -> None:
        sent, self._sent = self._sent or [], None
        if request:
            self._send([("begin", sent[0][1] | {"rank": request.rank}), *sent[1:]])
