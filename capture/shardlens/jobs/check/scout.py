"""A run of rank 0 that only has to show the meshes, by which the server chooses the ranks."""

from __future__ import annotations

from shardlens.record.session import Session
from shardlens.request import Record, Request, Send


class _Scouted(BaseException):
    pass


def scout(request: Request, send: Send) -> None:
    """Ends soon after the first DTensor. A script that makes none is recorded whole."""
    has_seen_one = was_stopped = False

    def send_and_stop(records: list[Record]) -> None:
        nonlocal has_seen_one, was_stopped
        send(records)
        has_seen_one |= any(record[0] == "type" and "mesh" in record[1] for record in records)
        if has_seen_one and not was_stopped and session.recorder.is_live():
            was_stopped = True
            raise _Scouted

    session = Session(request, send_and_stop)
    session.record_everything()
    error = session.run_script()
    if was_stopped:
        session.writer.fact("scouted")
        session.writer.write("end", "stopped")
        session.writer.flush()
    else:
        session.finish(error)
