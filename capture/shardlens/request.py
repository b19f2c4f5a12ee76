"""What the server asks of one run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, Protocol

Record = list[Any] | tuple[Any, ...]
Send = Callable[[list[Record]], None]
"""Delivers the next records of a run's trace to the server."""
End = Callable[[], NoReturn]
"""Ends a run at once, from anywhere in the script."""

_RANKS_PER_HOST = {
    "torchrun": "LOCAL_WORLD_SIZE",
    "srun": "SLURM_NTASKS_PER_NODE",
    "mpirun": "OMPI_COMM_WORLD_LOCAL_SIZE",
}


@dataclass(frozen=True)
class Request:
    """The fields of a `run` message (docs/protocol.md)."""

    id: int = 0
    job: str = "record"
    rank: int = 0
    ranks: list[int] = field(default_factory=list)
    """Those that run together; empty if this one runs alone."""
    matcher: int | None = None
    """The descriptor of a socket to the matcher. The supervisor sets it."""
    supervisor: int | None = None
    """The descriptor of a socket on which a validation asks for ranks. The supervisor sets it."""
    attempt: int = 0
    """A validation runs the script several times, and each time with the files as they were."""
    world_size: int = 1
    script: str | None = None
    module: str | None = None
    args: list[str] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    launcher: str = "torchrun"
    cwd: str = "."
    roots: list[str] = field(default_factory=list)
    buffers: dict[str, str] = field(default_factory=dict)
    steps: int = 1
    timeout: float = 300
    memory_limit: int = 0
    allow_network: bool = False
    groups: dict[str, list[int]] = field(default_factory=dict)
    """Names for process groups, each with the ranks of one such group."""
    library_loops: list[str] = field(default_factory=list)
    """Installed files whose loops are left like the user's."""
    snapshot: str = ""
    """The name under which this run leaves a snapshot or, with `resume`, goes on from one."""
    resume: bool = False
    options: dict[str, Any] = field(default_factory=dict)
    gpu_name: str = "NVIDIA H100 80GB HBM3"
    gpu_memory: int = 80 << 30
    gpu_capability: int = 90
    """Ten times the major number, and the minor one."""
    gpu_multiprocessors: int = 132
    gpus_per_host: int = 8

    @property
    def local_world_size(self) -> int:
        """The ranks of a full host. A target's `env` can change it by the launcher's variable."""
        usual = min(self.world_size, self.gpus_per_host)
        return int(self.env.get(_RANKS_PER_HOST[self.launcher], usual))


class Snapshots(Protocol):
    def take(
        self, prepare: Callable[[], None], accepts: Callable[[Request], bool], early: bool = False
    ) -> Request | None:
        """Returns None. A fork calls `prepare`, and returns once for each run that it `accepts`.

        Each of those may take one more. A run from the top may first take an `early` one.
        """

    def pack(self, records: list[Record]) -> Callable[[], None]:
        """Encodes them now, for each later run to send at once."""

    def end(self) -> NoReturn:
        """Ends such a run at once."""


class Siblings(Protocol):
    def fork(self, is_safe: bool) -> Request | None:
        """Returns None, and in a fork for each other rank that rank's request.

        Unless it is safe, by the caller's judgement and its own, the others start from the top.
        A second call does nothing.
        """
