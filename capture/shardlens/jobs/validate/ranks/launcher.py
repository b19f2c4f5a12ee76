"""Starts the processes in which the user's script runs."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import secrets
import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardlens import guard
from shardlens.cluster import link
from shardlens.jobs.validate.backend.process_groups import Store
from shardlens.jobs.validate.ranks import memory, torchrun
from shardlens.jobs.validate.ranks.channel import Channel
from shardlens.jobs.validate.ranks.exporting_rank import ExportingRank
from shardlens.jobs.validate.ranks.processes import Process, Processes, answer
from shardlens.jobs.validate.ranks.rank import Rank, Role
from shardlens.request import Request


class Options(NamedTuple):
    """The request's options (docs/protocol.md, "Validation")."""

    backend: str = "lockstep"
    device: str = "cpu"
    pass_orders: str = ""
    torchrun: bool = False

    @staticmethod
    def of(request: Request) -> Options:
        return Options(**{k: v for k, v in request.options.items() if k in Options._fields})


class Launcher:
    def __init__(self, request: Request, processes: Processes) -> None:
        self.options = Options.of(request)
        self.torchrun = torchrun.Torchrun(request.timeout) if self.options.torchrun else None
        self._request = request
        self._processes = processes
        self._memory = memory.available_memory(request)
        self._processes_here = self.torchrun.local_size if self.torchrun else request.world_size
        self._orders = json.loads(self.options.pass_orders or "[]")
        self._peers = None
        if self.torchrun and self.torchrun.rank == 0:
            self._peers = torchrun.Peers(self.torchrun, processes)

    def record(self, kind: str, world_size: int) -> list[tuple[Process, Any]]:
        """Runs the ranks together, and returns their processes and recordings."""
        size = 1 if kind == "alone" else world_size
        if self._processes_here * memory.PROCESS_BYTES > self._memory:
            raise memory.refusal(size * memory.PROCESS_BYTES, self._memory, size)

        def start(number: int) -> Process:
            request = dataclasses.replace(self._request, rank=number, world_size=world_size)
            request = dataclasses.replace(request, ranks=list(range(size)))
            role = Role(request, kind, self._memory)
            if kind == "exported" and self._orders:
                role = role._replace(order=self._orders[number])
            if self._peers and number > 0:
                return self._peers.start(role)
            name = "the reference" if kind == "alone" else f"rank {number}"
            quiet, role = number > 0 or kind != "plain", self._place(role, number)
            return self._processes.fork(name, lambda channel: _serve(role, channel), quiet)

        processes = list(map(start, range(size)))
        link.serve({rank: each.channel.connection for rank, each in enumerate(processes)}, size)
        ranks = [(process, process.result()) for process in processes]
        if kind != "alone" and any(recording["too_large"] for _, recording in ranks):
            raise memory.refusal(self._estimate(), self._memory, size)
        return ranks

    def lend_processes(self) -> None:
        """What a rank of torchrun other than the first does, until the validation ends."""
        assert self.torchrun
        number, local_rank = self.torchrun.rank, self.torchrun.local_rank

        def start(role: Role, channel: Channel) -> None:
            options = role.request.options | self._request.options
            role = role._replace(
                request=dataclasses.replace(
                    self._request, rank=number, ranks=role.request.ranks, options=options
                )
            )
            role = self._place(role, local_rank)
            self._processes.fork(f"rank {number}", lambda _: _serve(role, channel), quiet=True)
            channel.connection.close()

        torchrun.lend(self.torchrun, start)

    def store(self) -> Store:
        """A new one for each set of process groups."""
        name = f"shardlens-{secrets.token_hex(8)}"
        if self.torchrun:
            return self.torchrun.address._replace(prefix=name)
        return Store(path=os.path.join(tempfile.gettempdir(), name))

    def _place(self, role: Role, local_rank: int) -> Role:
        """NCCL's ranks are dealt out to the GPUs; those of the other backends share the first."""
        if self.torchrun and role.kind != "alone":
            variables = self.torchrun.variables | role.request.env
            role = role._replace(request=dataclasses.replace(role.request, env=variables))
        if self.options.device == "cpu":
            return role
        if self.options.backend != "nccl" or not self._gpus:
            return role._replace(device="cuda:0")
        shares = self._gpus < self._processes_here
        return role._replace(device=f"cuda:{local_rank % self._gpus}", shares_gpu=shares)

    @functools.cached_property
    def _gpus(self) -> int:
        """Asked in a child, since a process that has touched CUDA cannot fork."""
        return self._ask("the count of GPUs", torch.cuda.device_count)

    def _estimate(self) -> int:
        def measure() -> int:
            _guard(self._request)
            return memory.estimate(self._request)

        return self._ask("the estimate", measure)

    def _ask(self, name: str, work: Callable[[], int]) -> int:
        return self._processes.fork(name, lambda channel: answer(channel, work), True).result()


def _serve(role: Role, channel: Channel) -> None:
    """The matcher has the channel until the script ends, however it does."""
    matcher = link.RemoteLink(channel.connection)
    ranks: list[Rank] = []

    def record() -> Any:
        try:
            _guard(role.request)
            ranks.append((ExportingRank if role.kind == "exported" else Rank)(role, matcher))
            return ranks[0].record()
        finally:
            matcher.close()

    answer(channel, record)
    while ranks:
        name, arguments = channel.receive()
        answer(channel, functools.partial(ranks[0].serve, name, arguments))


def _guard(request: Request) -> None:
    """A job that is run by hand has no folder for the guard."""
    if guard.run_folders():
        guard.install(request)
