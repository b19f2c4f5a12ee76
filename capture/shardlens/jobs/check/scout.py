"""A run of rank 0 that only has to show the groups, by which the server chooses the ranks."""

from __future__ import annotations

from typing import Any, NoReturn

from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.session import Session
from shardlens.record.training import is_idle_backward
from shardlens.request import Request, Send


class _Scouted(BaseException):
    pass


def scout(request: Request, send: Send) -> None:
    """Ends at the first DTensor, or at a backward pass if each group has been used by then.

    Another script is recorded whole: to run the ranks again for a late group would cost more.
    """
    session, patches, was_stopped = Session(request, send), Patches(), False
    recorder = session.recorder

    def stop() -> NoReturn:
        nonlocal was_stopped
        patches.undo()
        was_stopped = True
        raise _Scouted

    def create(original: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> None:
        original(tensor, *args, **kwargs)
        if recorder.is_live():
            recorder.meshes.mesh(tensor.device_mesh)
            recorder.meshes.mesh(tensor.device_mesh._get_root_mesh(), holds_tensors=False)
            stop()

    def run_backward(proceed: Function, roots: Any, /, *args: Any, **kwargs: Any) -> Any:
        if recorder.is_live() and not is_idle_backward(roots) and recorder.meshes.has_all_groups():
            stop()
        return proceed(roots, *args, **kwargs)

    session.record_everything()
    patches.wrap("torch.distributed.tensor:DTensor.__init__", create)
    events.backward.subscribe(patches, run_backward)
    error = session.run_script()
    if was_stopped:
        session.writer.fact("scouted")
        session.writer.write("end", "stopped")
        session.writer.flush()
    else:
        session.finish(error)
