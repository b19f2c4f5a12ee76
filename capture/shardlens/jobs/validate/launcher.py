"""Starts the processes in which the user's script runs."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import secrets
import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch

from shardlens import guard
from shardlens.jobs.validate import sizes, torchrun
from shardlens.jobs.validate.channel import Channel
from shardlens.jobs.validate.errors import Incomparable
from shardlens.jobs.validate.exporting_rank import ExportingRank
from shardlens.jobs.validate.process_groups import Store
from shardlens.jobs.validate.processes import Process, Processes, answer
from shardlens.jobs.validate.rank import Rank, Role
from shardlens.jobs.validate.rendezvous import Captured, RankFailed, Rendezvous
from shardlens.request import Request


class Options(NamedTuple):
    """The request's options (docs/protocol.md, "Validation")."""

    backend: str = "lockstep"
    device: str = "cpu"
    cuda_graph: bool = False
    reference: str = ""
    exported: bool = False
    pass_name: str = ""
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
        self._memory = sizes.available_memory(request)
        self._processes_here = self.torchrun.local_size if self.torchrun else request.world_size
        self._orders = json.loads(self.options.pass_orders or "[]")
        self._peers = None
        if self.torchrun and self.torchrun.rank == 0:
            self._peers = torchrun.Peers(self.torchrun, processes)

    def capture(
        self, on_rank_done: Callable[[int], None], dropout: bool = False, exported: bool = False
    ) -> list[Captured]:
        size = self._request.world_size
        if self._processes_here * sizes.PROCESS_BYTES > self._memory:
            raise sizes.refusal(size * sizes.PROCESS_BYTES, self._memory, size)

        def start(number: int) -> Process:
            request = dataclasses.replace(self._request, rank=number)
            role = Role(request, self._memory, dropout=dropout, exported=exported)
            if exported and self._orders:
                role = role._replace(order=self._orders[number])
            if self._peers and number > 0:
                return self._peers.start(role)
            return self._fork(f"rank {number}", self._place(role, number))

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
            role = self._place(Role(request, self._memory, alone=True), 0)
            process = self._fork("the reference", role)
            try:
                return Rendezvous(1, lambda _: process).capture()[0]  # noqa: B023
            except RankFailed as failure:
                failures.append(failure.clause())
            process.end()
        raise Incomparable(failures[0])

    def lend_processes(self) -> None:
        """What a rank of torchrun other than the first does, until the validation ends."""
        assert self.torchrun
        number, local_rank = self.torchrun.rank, self.torchrun.local_rank

        def start(role: Role, channel: Channel) -> None:
            options = role.request.options | self._request.options
            role = role._replace(
                request=dataclasses.replace(self._request, rank=number, options=options)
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
        """NCCL's ranks are spread over the GPUs; those of the other backends share the first."""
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
            return sizes.estimate(self._request)

        return self._ask("the estimate", measure)

    def _ask(self, name: str, work: Callable[[], int]) -> int:
        return self._processes.fork(name, lambda channel: answer(channel, work), True).result()

    def _fork(self, name: str, role: Role) -> Process:
        quiet = role.request.rank > 0 or role.alone or role.dropout or role.exported
        return self._processes.fork(name, lambda channel: _serve(role, channel), quiet)


def _serve(role: Role, channel: Channel) -> None:
    _guard(role.request)
    rank = (ExportingRank if role.exported else Rank)(role, channel)
    answer(channel, rank.capture)
    rank.serve_until_received()


def _guard(request: Request) -> None:
    """A job that is run by hand has no folder for the guard."""
    if guard.run_folders():
        guard.install(request)
