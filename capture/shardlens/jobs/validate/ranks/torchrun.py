"""Under torchrun: rank 0 coordinates, and each other rank lends it a process on its own host."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import secrets
import socket
from collections.abc import Callable
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, answer_challenge, deliver_challenge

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
        host, port = os.environ["MASTER_ADDR"].strip("[]"), int(os.environ["MASTER_PORT"])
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
        one_host = torchrun.address.one_host
        both = not one_host and socket.has_dualstack_ipv6()
        self._listener = socket.create_server(
            (_LOOPBACK if one_host else "", 0),
            family=socket.AF_INET6 if both else socket.AF_INET,
            backlog=torchrun.size,
            dualstack_ipv6=both,
        )
        port = self._listener.getsockname()[1]
        torchrun.store.set(_INVITATION, json.dumps([port, self._key.hex()]))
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
                connection = Connection(self._listener.accept()[0].detach())
                deliver_challenge(connection, self._key)
                answer_challenge(connection, self._key)
                return Process(name, Channel(connection))


def lend(torchrun: Torchrun, start: Callable[[Request, Role, Channel], None]) -> None:
    """Has a process started, on a connection of its own, whenever the coordinator asks."""
    try:
        port, key = json.loads(torchrun.store.get(_INVITATION))
    except RuntimeError as error:
        raise Limit("rank 0 did not begin the validation", "its own output tells why") from error
    host = _LOOPBACK if torchrun.address.one_host else torchrun.address.host

    def connect() -> Channel:
        # multiprocessing's own client knows only IPv4.
        connection = Connection(socket.create_connection((host, port)).detach())
        answer_challenge(connection, bytes.fromhex(key))
        deliver_challenge(connection, bytes.fromhex(key))
        return Channel(connection)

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
