"""A run of rank 0 that only has to show the groups, by which the server chooses the ranks."""

from __future__ import annotations

import os
from typing import Any

from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.session import Session
from shardlens.record.training import is_idle_backward
from shardlens.request import End, Request, Send


def scout(request: Request, send: Send, end: End) -> None:
    """Ends at the first DTensor, or at a backward pass if each group has been used by then.

    Another script is recorded whole: to run the ranks again for a late group would cost more.
    """
    session, patches, process = Session(request, send), Patches(), os.getpid()
    recorder = session.recorder

    def stop() -> None:
        """An exception would run the script's handlers, which may wait for a thread, or kill."""
        if os.getpid() != process:
            return
        try:
            session.writer.fact("scouted")
            session.writer.write("end", "stopped")
            session.writer.flush()
        finally:
            end()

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
    session.finish(session.run_script())
