"""Starts the processes in which the user's script runs."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import json
import os
import secrets
import tempfile
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, NamedTuple

import torch

from shardlens.cluster import link
from shardlens.jobs.validate.backend.process_groups import Store
from shardlens.jobs.validate.ranks import degrees, memory, torchrun
from shardlens.jobs.validate.ranks.channel import Channel
from shardlens.jobs.validate.ranks.processes import Process, Supervisor
from shardlens.jobs.validate.ranks.rank import Role
from shardlens.jobs.validate.recording.given import GivenMemory, GivenResult
from shardlens.request import Request

Gifts = tuple[list[GivenResult], list[GivenMemory]]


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
    def __init__(self, request: Request, library: Path) -> None:
        """`library` is the backend's."""
        assert request.supervisor is not None
        self.options = Options.of(request)
        self.torchrun = torchrun.Torchrun(request.timeout) if self.options.torchrun else None
        self._supervisor = Supervisor(request.supervisor)
        self._request = dataclasses.replace(request, job="validated_rank", supervisor=None)
        self._library = str(library)
        self._has_degrees_of_one = False
        self._ahead: list[Process] = []
        self._attempts = itertools.count()
        self._memory = memory.available_memory(request)
        self._processes_here = self.torchrun.local_size if self.torchrun else request.world_size
        self._orders = json.loads(self.options.pass_orders or "[]")
        self._peers = None
        if self.torchrun and self.torchrun.rank == 0:
            self._peers = torchrun.Peers(self.torchrun)

    def record(self, kind: str, world_size: int, given: Gifts) -> list[tuple[Process, Any]]:
        """Runs the ranks together, and returns their processes and recordings."""
        size = 1 if kind == "alone" else world_size
        if self._processes_here * memory.PROCESS_BYTES > self._memory:
            raise memory.refusal(size * memory.PROCESS_BYTES, self._memory, size)
        if kind == "alone" and world_size == 1:
            return self._run_alone(given)
        ranks = _finish(self._start(kind, size, world_size, given), world_size)
        if kind != "alone" and any(recording["too_large"] for _, recording in ranks):
            whole = self._request.world_size
            ((_, needed),) = _finish(self._start("estimate", 1, whole, given), whole)
            raise memory.refusal(needed, self._memory, size)
        if kind == "plain" and self._may_run_ahead(ranks):
            self._ahead = self._start("alone", 1, 1, ([], []))
        return ranks

    def lend_processes(self) -> None:
        """What a rank of torchrun other than the first does, until the validation ends."""
        assert self.torchrun
        local_rank = self.torchrun.local_rank

        def start(theirs: Request, role: Role, channel: Channel) -> None:
            request = dataclasses.replace(
                self._request,
                rank=theirs.rank,
                ranks=theirs.ranks,
                attempt=theirs.attempt,
                options=theirs.options | self._request.options,
            )
            self._supervisor.start([(self._place(request, role, local_rank), channel.connection)])

        torchrun.lend(self.torchrun, start)

    def store(self) -> Store:
        """A new one for each set of process groups."""
        name = f"shardlens-{secrets.token_hex(8)}"
        if self.torchrun:
            return self.torchrun.address._replace(prefix=name)
        return Store(path=os.path.join(tempfile.gettempdir(), name))

    def _may_run_ahead(self, ranks: list[tuple[Process, Any]]) -> bool:
        """The run on one rank is nearly always wanted, and lockstep leaves a core for it."""
        is_idle = (self.options.backend, self.options.device) == ("lockstep", "cpu")
        return is_idle and all(each["is_small"] and not each["failed"] for _, each in ranks)

    def _run_alone(self, given: Gifts) -> list[tuple[Process, Any]]:
        """A script that refuses a world of one may take it with other degrees of parallelism."""
        ahead, self._ahead = self._ahead, []
        if any(given) or not ahead:
            ahead = self._start("alone", 1, 1, given, self._has_degrees_of_one)
        ranks = _finish(ahead, 1)
        if ranks[0][1]["failed"] and not self._has_degrees_of_one and not any(given):
            self._has_degrees_of_one = True
            return self._run_alone(given)
        return ranks

    def _start(
        self, kind: str, size: int, world_size: int, given: Gifts, degrees_of_one: bool = False
    ) -> list[Process]:
        args = self._request.args
        shared = dataclasses.replace(
            self._request,
            args=degrees.for_one_rank(args) if degrees_of_one else args,
            world_size=world_size,
            ranks=list(range(size)),
            attempt=next(self._attempts),
        )

        own: list[tuple[Request, Connection]] = []

        def create(number: int) -> Process:
            request = dataclasses.replace(shared, rank=number)
            order = self._orders[number] if kind == "exported" and self._orders else None
            role = Role(kind, self._memory, order, degrees_of_one=degrees_of_one)
            if self._peers and number > 0:
                return self._peers.start(request, role)
            ours, theirs = Pipe()
            own.append((self._place(request, role, number), theirs))
            name = "the reference" if kind == "alone" else f"rank {number}"
            return Process(name, Channel(ours), functools.partial(self._supervisor.end, request))

        processes = list(map(create, range(size)))
        # CUDA does not survive a fork.
        for together in [own] if self.options.device == "cpu" else [[each] for each in own]:
            self._supervisor.start(together)
        if kind == "alone":
            processes[0].send(*given)
        return processes

    def _place(self, request: Request, role: Role, local_rank: int) -> Request:
        """NCCL's ranks are dealt out to the GPUs; those of the other backends share the first."""
        role = role._replace(library=self._library)
        if self.options.device != "cpu":
            gpus = torch.cuda.device_count() if self.options.backend == "nccl" else 0
            shares = 0 < gpus < self._processes_here
            role = role._replace(device=f"cuda:{local_rank % (gpus or 1)}", shares_gpu=shares)
        variables = self.torchrun.variables if self.torchrun and role.kind != "alone" else {}
        options = request.options | {"role": role._asdict()}
        return dataclasses.replace(request, env=variables | request.env, options=options)


def _finish(processes: list[Process], world_size: int) -> list[tuple[Process, Any]]:
    link.serve(dict(enumerate(each.channel.connection for each in processes)), world_size)
    return [(process, process.result()) for process in processes]
