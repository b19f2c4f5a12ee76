"""Carries out the backend's collectives with Gloo or NCCL."""

from __future__ import annotations

import datetime
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from shardlens.jobs.validate.backend.program import Collective
from shardlens.jobs.validate.errors import Limit

_SCHEMA = (
    "communicate(str kind, int[] ranks, str reduce, int root, int tag, "
    "Tensor[] sends, Tensor[] receives) -> ()"
)
Tensors = list[torch.Tensor]


class Store(NamedTuple):
    """Where ranks find each other: in a file, or in torchrun's store."""

    path: str = ""
    host: str = ""
    port: int = 0
    prefix: str = ""
    one_host: bool = True

    def open(self) -> Any:
        if self.path:
            return dist.PrefixStore(self.prefix, dist.FileStore(self.path))
        return dist.PrefixStore(self.prefix, dist.TCPStore(self.host, self.port, is_master=False))


class ProcessGroups:
    """The groups are bare backends, since the script's fake groups stay registered here."""

    def __init__(self, backend: str, store: Store, rank: int, device: str, timeout: float) -> None:
        if not (dist.is_nccl_available() if backend == "nccl" else dist.is_gloo_available()):
            raise Limit(f"this torch is built without {backend}", "use `--backend lockstep`")
        if store.one_host:
            loopback = "lo" if os.uname().sysname == "Linux" else "lo0"
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = loopback
        self._backend = backend
        self._store = store.open()
        self._rank = rank
        # Gloo takes GPU tensors for only some collectives.
        self._device = device if backend == "nccl" else "cpu"
        self._timeout = datetime.timedelta(seconds=timeout)
        self._groups: dict[tuple[bool, tuple[int, ...]], Any] = {}
        self._sending: list[tuple[Any, torch.Tensor]] = []
        self._library = torch.library.Library("shardlens_host", "DEF")
        self._library.define(_SCHEMA)
        self._library.impl("communicate", self._communicate, "CompositeExplicitAutograd")

    def join(self, collectives: list[Collective]) -> None:
        """Messages get a group for each direction, as NCCL would queue a receive behind a send."""
        for key in dict.fromkeys(_key(c.kind, c.ranks) for c in collectives):
            is_message, ranks = key
            if self._rank not in ranks or len(ranks) == 1 or key in self._groups:
                continue
            self._groups[key] = self._create(dist.PrefixStore(repr(key), self._store), ranks)
            # NCCL connects on first use, and blocks until the other ranks do.
            token = [torch.zeros(1, device=self._device)]
            kind = ("recv", "send")[ranks[0] == self._rank] if is_message else "all_reduce"
            self._communicate(kind, list(ranks), "sum", -1, 0, token, token)
            self.finish()

    def finish(self) -> None:
        while self._sending:
            self._sending.pop()[0].wait()

    def _create(self, store: Any, ranks: tuple[int, ...]) -> Any:
        position = ranks.index(self._rank)
        if self._backend == "gloo":
            return dist.ProcessGroupGloo(store, position, len(ranks), self._timeout)
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        return dist.ProcessGroupNCCL(store, position, len(ranks), options)

    def _communicate(
        self,
        kind: str,
        ranks: list[int],
        reduce: str,
        root: int,
        tag: int,
        sends: Tensors,
        receives: Tensors,
    ) -> None:
        group = self._groups[_key(kind, tuple(ranks))]
        sent = [tensor.to(device=self._device).flatten() for tensor in sends]
        got = [tensor.new_empty(tensor.numel(), device=self._device) for tensor in receives]
        if kind == "send":
            self._sending.append((group.send(sent, 1, tag), sent[0]))
            return
        if kind == "recv":
            group.recv(got, 0, tag).wait()
        elif reduce:
            got = self._reduce(group, kind, reduce, sent, got)
        else:
            got = _move(group, kind, root, sent, got)
        for tensor, value in zip(receives, got, strict=False):
            tensor.copy_(value.view(tensor.shape))

    def _reduce(self, group: Any, kind: str, reduce: str, sent: Tensors, got: Tensors) -> Tensors:
        divides = reduce == "avg" and self._backend == "gloo"
        operation = getattr(dist.ReduceOp, "SUM" if divides else reduce.upper())
        total = torch.cat(sent)
        if kind == "reduce_scatter" and _even(sent):
            options = dist.ReduceScatterOptions()
            options.reduceOp = operation
            group._reduce_scatter_base(got[0], total, options).wait()
            total = got[0]
        else:
            options = dist.AllreduceOptions()
            options.reduceOp = operation
            group.allreduce([total], options).wait()
            if kind == "reduce_scatter":
                total = total.split([piece.numel() for piece in sent])[group.rank()]
        return [total / group.size() if divides else total]


def _move(group: Any, kind: str, root: int, sent: Tensors, got: Tensors) -> Tensors:
    """Collectives that only move bytes. What is uneven or rooted becomes an all-to-all."""
    size, dtype = group.size(), (got or sent)[0].dtype
    sent, got = ([piece.view(torch.uint8) for piece in pieces] for pieces in (sent, got))
    nothing = (sent or got)[0].new_empty(0)
    if kind == "broadcast":
        options = dist.BroadcastOptions()
        options.rootRank = root
        group.broadcast(sent, options).wait()
        return [sent[0].view(dtype)]
    if kind == "all_gather" and _even(got):
        gathered = torch.cat(got)
        group._allgather_base(gathered, sent[0]).wait()
        return list(gathered.view(dtype).tensor_split(size))

    def at_root(pieces: Tensors) -> Tensors:
        return [pieces[0] if position == root else nothing for position in range(size)]

    if kind == "scatter":
        sent, got = sent or [nothing] * size, at_root(got)
    elif kind == "gather":
        sent, got = at_root(sent), got or [nothing] * size
    elif kind == "all_gather":
        sent = sent * size
    received, sizes = torch.cat(got), [piece.numel() for piece in got]
    lengths = [piece.numel() for piece in sent]
    group.alltoall_base(received, torch.cat(sent), sizes, lengths, dist.AllToAllOptions()).wait()
    pieces = received.view(dtype).split([length // dtype.itemsize for length in sizes])
    return [pieces[root]] if kind == "scatter" else list(pieces)


def _even(pieces: Tensors) -> bool:
    return len({piece.numel() for piece in pieces}) == 1


def _key(kind: str, ranks: tuple[int, ...]) -> tuple[bool, tuple[int, ...]]:
    return kind in ("send", "recv"), ranks
