"""Leaves out the work that Dynamo does only for its logs."""

from shardlens.patching.patches import Patches


def skip_work_for_logs() -> None:
    patches = Patches()
    # To time a frame's guards, it first writes 32 MiB to flush the processor's caches.
    patches.set("torch._dynamo.guards:profile_guard_manager", lambda *_: 0.0)
    # It tokenizes each file that it traces, to name functions with their classes.
    patches.set("torch._dynamo.symbolic_convert:get_funcname", lambda *_: None)
