"""A run of rank 0 that only has to show the meshes, by which the server chooses the ranks."""

from __future__ import annotations

from typing import Any

from shardlens.patching.patches import Function, Patches
from shardlens.record.session import Session
from shardlens.request import Request, Send


class _Scouted(BaseException):
    pass


def scout(request: Request, send: Send) -> None:
    """Ends at the first DTensor. A script that makes none is recorded whole."""
    session, patches, was_stopped = Session(request, send), Patches(), False

    def create(original: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> None:
        nonlocal was_stopped
        original(tensor, *args, **kwargs)
        if session.recorder.is_live():
            patches.undo()
            session.recorder.meshes.mesh(tensor.device_mesh)
            session.recorder.meshes.mesh(tensor.device_mesh._get_root_mesh(), holds_tensors=False)
            was_stopped = True
            raise _Scouted

    session.record_everything()
    patches.wrap("torch.distributed.tensor:DTensor.__init__", create)
    error = session.run_script()
    if was_stopped:
        session.writer.fact("scouted")
        session.writer.write("end", "stopped")
        session.writer.flush()
    else:
        session.finish(error)
