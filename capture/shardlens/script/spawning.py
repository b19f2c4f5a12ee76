"""Scripts that start their own ranks: this rank's function runs here, and the others not at all."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from shardlens.patching.callers import calling_file
from shardlens.patching.limit import SimulationLimit, wrong_world_size
from shardlens.patching.patches import Function, Patches
from shardlens.request import Request
from shardlens.script.steps import Steps
from shardlens.script.user_code import UserCode


class _Joined:
    """The handle of ranks that have ended."""

    processes = ()

    def join(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def pids(self) -> list[int]:
        return []


def install_launchers(
    patches: Patches, request: Request, rank: Callable[[], int], code: UserCode, steps: Steps
) -> None:
    started: list[Any] = []

    def spawn(
        original: Function,
        /,
        fn: Function,
        args: tuple[Any, ...] = (),
        nprocs: int = 1,
        join: bool = True,
        *rest: Any,
        **options: Any,
    ) -> _Joined | None:
        if dist.is_initialized():
            raise SimulationLimit(
                "a rank starts processes of its own with `torch.multiprocessing`",
                "give the target `args` with which the script leaves this out",
            )
        if nprocs not in (request.world_size, request.local_world_size):
            raise wrong_world_size(nprocs, request.world_size)
        fn(rank() % nprocs, *args)
        return None if join else _Joined()

    def start(original: Function, process: Any) -> None:
        """The nth process is rank n if it is told so, by a script that has joined no group."""
        numbers = [a for a in (*process._args, *process._kwargs.values()) if type(a) is int]
        is_rank = len(started) in numbers and (started or not dist.is_initialized())
        if not (is_rank and code.path_of(calling_file()) and _uses_distributed(process._target)):
            original(process)
            return
        started.append(process)
        process._popen = _Ended()
        if len(started) - 1 == rank():
            with steps.unseen_by_outer_loops():
                process.run()

    for name in ("spawn", "start_processes"):
        patches.wrap(f"torch.multiprocessing:{name}", spawn, everywhere=True)
    patches.wrap("multiprocessing.process:BaseProcess.start", start)


def _uses_distributed(function: Any) -> bool:
    """Whether the function's module mentions the call that makes a process a rank."""
    functions = [function, *getattr(function, "__globals__", {}).values()]
    codes = (vars(type(f)).get("__code__") and f.__code__ for f in functions)
    joining = {"init_process_group", "init_device_mesh"}
    return any(code and not joining.isdisjoint(code.co_names) for code in codes)


class _Ended:
    """What a `Process` asks about its child."""

    pid = sentinel = returncode = 0

    def poll(self, *args: Any) -> int:
        return 0

    wait = terminate = kill = close = poll
