"""Under torchrun: rank 0 coordinates, and each other rank lends it a process on its own host."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import secrets
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Client, Listener

import torch.distributed as dist

from shardlens.jobs.validate.backend.process_groups import Store
from shardlens.jobs.validate.errors import Limit, first_line
from shardlens.jobs.validate.ranks.channel import Channel
from shardlens.jobs.validate.ranks.processes import Process
from shardlens.jobs.validate.ranks.rank import Role
from shardlens.request import Request

_INVITATION = "shardlens/invitation"
_LOOPBACK = "127.0.0.1"
_OF_THE_HOST = ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "GROUP_WORLD_SIZE")


class Torchrun:
    """What torchrun tells a rank. Its store carries the port and the key of the coordinator."""

    def __init__(self, timeout: float) -> None:
        self.rank = int(os.environ["RANK"])
        self.size = int(os.environ["WORLD_SIZE"])
        self.local_rank = int(os.environ["LOCAL_RANK"])
        self.local_size = int(os.environ["LOCAL_WORLD_SIZE"])
        self.variables = {name: os.environ[name] for name in _OF_THE_HOST if name in os.environ}
        """The script gets these as they are: only torchrun knows how ranks lie on hosts."""
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        one_host = self.size == self.local_size or host in ("localhost", _LOOPBACK)
        self.address = Store(host=host, port=port, one_host=one_host)
        serves = self.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
        limit = datetime.timedelta(seconds=timeout)
        try:
            store = dist.TCPStore(host, port, is_master=serves, timeout=limit)
        except RuntimeError as error:
            message = f"torchrun's store at {host}:{port} does not answer: {first_line(error)}"
            raise Limit(message, "check torchrun's rendezvous options") from error
        self.store = dist.PrefixStore(os.environ.get("TORCHELASTIC_RESTART_COUNT", "0"), store)


class Peers:
    """The coordinator's side. It waits until all the other ranks have come."""

    def __init__(self, torchrun: Torchrun) -> None:
        self._key = secrets.token_bytes(32)
        address = (_LOOPBACK if torchrun.address.one_host else "", 0)
        self._listener = Listener(address, backlog=torchrun.size, authkey=self._key)
        torchrun.store.set(_INVITATION, json.dumps([self._listener.address[1], self._key.hex()]))
        self._lenders: dict[int, Process] = {}
        while len(self._lenders) < torchrun.size - 1:
            lender = self._accept("a rank of torchrun")
            self._lenders[lender.result()] = lender
        torchrun.store.delete_key(_INVITATION)

    def start(self, request: Request, role: Role) -> Process:
        self._lenders[request.rank].send(request, role)
        return self._accept(f"rank {request.rank}")

    def _accept(self, name: str) -> Process:
        while True:
            with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                return Process(name, Channel(self._listener.accept()))


def lend(torchrun: Torchrun, start: Callable[[Request, Role, Channel], None]) -> None:
    """Has a process started, on a connection of its own, whenever the coordinator asks."""
    try:
        port, key = json.loads(torchrun.store.get(_INVITATION))
    except RuntimeError as error:
        raise Limit("rank 0 did not begin the validation", "its own output tells why") from error
    host = _LOOPBACK if torchrun.address.one_host else torchrun.address.host

    def connect() -> Channel:
        return Channel(Client((host, port), authkey=bytes.fromhex(key)))

    try:
        control = connect()
    except OSError as error:
        message = f"rank {torchrun.rank} cannot reach rank 0 at {host}:{port}: {error.strerror}"
        raise Limit(message, "allow TCP connections between the hosts") from error
    control.send(("return", torchrun.rank))
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request, role = control.receive()
            start(request, role, connect())
