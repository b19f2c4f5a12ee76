"""Starts the processes in which the user's script runs."""

from __future__ import annotations

import dataclasses
import functools
import os
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch

from shardlens import guard
from shardlens.execute import rank, sizes
from shardlens.execute.channel import Channel
from shardlens.execute.errors import Incomparable, Limit
from shardlens.execute.process_groups import Store
from shardlens.execute.processes import Process, Processes, answer
from shardlens.execute.rendezvous import Captured, RankFailed, Rendezvous
from shardlens.request import Request


class Options(NamedTuple):
    """The request's options (docs/validation.md)."""

    backend: str = "lockstep"
    device: str = "cpu"
    cuda_graph: bool = False
    reference: str = ""

    @staticmethod
    def of(request: Request) -> Options:
        return Options(**{k: v for k, v in request.options.items() if k in Options._fields})


class Launcher:
    def __init__(self, request: Request, processes: Processes) -> None:
        self.options = Options.of(request)
        self._request = request
        self._processes = processes
        self._memory = sizes.available_memory()
        self._folder = tempfile.mkdtemp(prefix="shardlens-")
        self._stores = 0

    def capture(self, dropout: bool, on_rank_done: Callable[[int], None]) -> list[Captured]:
        size = self._request.world_size
        if self.processes_here() * sizes.PROCESS_BYTES > self._memory:
            raise sizes.refusal(size * sizes.PROCESS_BYTES, self._memory, size)
        start = functools.partial(self.start, dropout=dropout)
        try:
            return Rendezvous(size, start).capture(on_rank_done)
        except RankFailed as failure:
            if failure.outline.too_large:
                raise sizes.refusal(self._estimate(), self._memory, size) from None
            raise

    def capture_alone(self) -> Captured:
        """A script that insists on its world size may still take meshes of ones."""
        failures = []
        for size in dict.fromkeys((1, self._request.world_size)):
            request = dataclasses.replace(self._request, rank=0, world_size=size)
            role = rank.Role(request, self._memory, self.device_of(0), alone=True)
            process = self._fork("the reference", role)
            try:
                return Rendezvous(1, lambda _: process).capture()[0]  # noqa: B023
            except RankFailed as failure:
                fact = failure.outline.facts[0]
                message = fact["message"].partition("\n")[0]
                failures.append(
                    f"it raises {fact['type']}: {message}" if "type" in fact else message
                )
            process.end()
        raise Incomparable(failures[0])

    def start(self, number: int, dropout: bool) -> Process:
        request = dataclasses.replace(self._request, rank=number)
        role = rank.Role(request, self._memory, self.device_of(number), dropout)
        return self._fork(f"rank {number}", role)

    def store(self) -> Store:
        """A new one for each set of process groups."""
        self._stores += 1
        return Store(path=os.path.join(self._folder, f"store{self._stores}"))

    def processes_here(self) -> int:
        return self._request.world_size

    def device_of(self, number: int) -> str:
        """NCCL needs a GPU for each rank; the other backends share the first."""
        if self.options.device == "cpu":
            return "cpu"
        if self.options.backend != "nccl":
            return "cuda:0"
        if 0 < self._gpus < self.processes_here():
            raise Limit(
                f"NCCL needs a GPU for each of the {self.processes_here()} ranks, and this machine "
                f"has {self._gpus}",
                "use `--backend lockstep --device cuda`, or start shardlens with torchrun",
            )
        return f"cuda:{number}"

    @functools.cached_property
    def _gpus(self) -> int:
        """Asked in a child, since a process that has touched CUDA cannot fork."""
        return self._ask("the count of GPUs", torch.cuda.device_count)

    def _estimate(self) -> int:
        def measure() -> int:
            if "cache" in self._request.options:
                guard.install(self._request)
            return sizes.estimate(self._request)

        return self._ask("the estimate", measure)

    def _ask(self, name: str, work: Callable[[], int]) -> int:
        return self._processes.fork(name, lambda channel: answer(channel, work), True).result()

    def _fork(self, name: str, role: rank.Role) -> Process:
        def main(channel: Channel) -> None:
            rank.serve(role, channel)

        quiet = role.request.rank > 0 or role.alone or role.dropout
        return self._processes.fork(name, main, quiet)
