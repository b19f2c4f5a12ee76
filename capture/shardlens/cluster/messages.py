"""Collectives whose contents steer the script: Python objects, and small tensors from one rank.

A group whose first rank is not rank 0 is taken to be sent what rank 0 sent to its own.
"""

from __future__ import annotations

import inspect
import pickle
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardlens.cluster.peers import Key, Peers, pack
from shardlens.patching.callers import called_by_torch
from shardlens.patching.patches import Function, Patches

Arguments = dict[str, Any]

# Seeds, counts, flags, shapes and pickles. Floats are weights, or a number or two.
_MOST_INTEGERS = 1 << 16
_MOST_FLOATS = 1


class Messages:
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._first_receiver: int | None = None
        self._last_sent: bytes | None = None

    def install(self, patches: Patches) -> None:
        for name, kind, role, exchange in (
            ("all_gather_object", "all_gather", "", self._gather),
            ("gather_object", "gather", "dst", self._gather),
            ("broadcast_object_list", "broadcast", "src", self._broadcast),
            ("scatter_object_list", "scatter", "src", self._scatter),
            ("send_object_list", "send", "dst", self._send),
            ("recv_object_list", "recv", "src", self._receive),
        ):
            patches.wrap(c10d, name, self._of_objects(kind, role, exchange), everywhere=True)
        # Not `isend` and `irecv`, which `P2POp` knows by identity.
        for name in ("broadcast", "send", "recv"):
            patches.wrap(dist, name, self._of_tensor)
        patches.wrap(dist, "batch_isend_irecv", self._of_batch)

    def _of_objects(
        self, kind: str, role: str, exchange: Callable[[Arguments, list[int], int], Any]
    ) -> Function:
        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            if c10d._rank_not_in_group(given.get("group")):
                return original(*args, **kwargs)
            group, ranks, peer = _parties(given, role, default=-1 if kind == "recv" else 0)
            self._peers.on_exchange(original.__name__, kind, group, peer)
            return exchange(given, ranks, peer)

        return call

    def _gather(self, given: Arguments, ranks: list[int], root: int) -> None:
        peers = self._peers
        own = pack(given["obj"])
        key = peers.number("gather", len(ranks))
        peers.leave(key, own)
        if root not in (-1, peers.rank):
            return
        results = given.get("object_list", given.get("object_gather_list"))
        if not results:
            raise ValueError("the rank that gathers must pass a list with a place for each rank")
        first = peers.collect(key) if 0 in ranks else None
        peers.guessed_values |= len(ranks) > 1
        for index, rank in enumerate(ranks):
            results[index] = pickle.loads(first if first and rank == 0 else own)

    def _broadcast(self, given: Arguments, ranks: list[int], source: int) -> None:
        objects = given["object_list"]
        key = self._peers.number("broadcast", len(ranks), ranks.index(source))
        if source == self._peers.rank:
            self._peers.leave(key, pack(list(objects)))
        elif message := self._collect(key, source, "broadcast_object_list"):
            objects[:] = pickle.loads(message)

    def _scatter(self, given: Arguments, ranks: list[int], source: int) -> None:
        key = self._peers.number("scatter", len(ranks), ranks.index(source))
        if source == self._peers.rank:
            message: bytes | None = pack(given["scatter_object_input_list"])
            self._peers.leave(key, message or b"")
        else:
            message = self._collect(key, source, "scatter_object_list")
        if message:
            share = pickle.loads(message)[ranks.index(self._peers.rank)]
            given["scatter_object_output_list"][0] = share

    def _send(self, given: Arguments, ranks: list[int], receiver: int) -> None:
        self._last_sent = pack(list(given["object_list"]))
        self._leave_for(receiver, "objects", self._last_sent)

    def _receive(self, given: Arguments, ranks: list[int], source: int) -> int:
        message = self._collect_from(source, "objects") or self._last_sent
        if message:
            given["object_list"][:] = pickle.loads(message)
            self._peers.guessed_sizes |= source > 0
        else:
            self._peers.missed = self._peers.missed or "recv_object_list"
        return max(source, 0)

    def _of_tensor(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        tensor, name, peers = given["tensor"], original.__name__, self._peers
        if not _is_carried(tensor) or c10d._rank_not_in_group(given.get("group")):
            return result
        _, ranks, peer = _parties(given, "dst" if name == "send" else "src", default=-1)
        message = None
        if name == "send":
            self._leave_for(peer, "tensor", _pack_tensor(tensor))
        elif name == "recv":
            message = self._collect_from(peer, "tensor")
        else:
            key = peers.number("tensor", len(ranks), ranks.index(peer))
            if peer == peers.rank:
                peers.leave(key, _pack_tensor(tensor))
            else:
                message = peers.collect(key)
        if message:
            _unpack_tensor(message, tensor)
        return result

    def _of_batch(self, original: Function, /, p2p_op_list: list[Any]) -> Any:
        works = original(p2p_op_list)
        for transfer in p2p_op_list:
            if not _is_carried(transfer.tensor):
                continue
            if transfer.op is dist.isend:
                self._leave_for(transfer.peer, "tensor", _pack_tensor(transfer.tensor))
            elif message := self._collect_from(transfer.peer, "tensor"):
                _unpack_tensor(message, transfer.tensor)
        return works

    def _collect(self, key: Key, source: int, function: str) -> bytes | None:
        message = self._peers.collect(key)
        if message is None:
            self._peers.missed = self._peers.missed or function
        self._peers.guessed_values |= source != 0
        return message

    def _leave_for(self, receiver: int, channel: str, message: bytes) -> None:
        peers = self._peers
        peers.leave(peers.number(channel, "to", receiver), message)
        if self._first_receiver in (None, receiver):
            self._first_receiver = receiver
            peers.leave(peers.number(channel, "to", "any"), message)

    def _collect_from(self, source: int, channel: str) -> bytes | None:
        peers = self._peers
        if peers.rank == 0:
            return None
        *_, count = peers.number(channel, "from", source)
        exact = peers.collect((channel, "to", peers.rank, count)) if source <= 0 else None
        return exact or peers.collect((channel, "to", "any", count))


def _is_carried(tensor: torch.Tensor) -> bool:
    most = _MOST_FLOATS if tensor.is_floating_point() else _MOST_INTEGERS
    is_plain = type(tensor) is torch.Tensor and not tensor.is_meta
    return is_plain and tensor.numel() <= most and not called_by_torch()


def _parties(given: Arguments, role: str, default: int) -> tuple[Any, list[int], int]:
    """The group, its ranks, and the global rank in the role of `src` or `dst`, or -1."""
    group = given.get("group") or c10d._get_default_group()
    ranks = dist.get_process_group_ranks(group)
    if not role:
        return group, ranks, -1
    within, peer = given.get(f"group_{role}"), given.get(role)
    peer = ranks[within] if within is not None else default if peer is None else peer
    if peer != -1:
        dist.get_group_rank(group, peer)
    return group, ranks, peer


def _pack_tensor(tensor: torch.Tensor) -> bytes:
    with torch._C._DisableTorchDispatch():
        return pickle.dumps(torch._C.TensorBase.tolist(tensor.detach().reshape(-1)))


def _unpack_tensor(message: bytes, tensor: torch.Tensor) -> None:
    """The tensor stays a stand-in. Sizes that differ are for the analysis to report."""
    numbers = pickle.loads(message)
    if len(numbers) == tensor.numel():
        with torch._C._DisableTorchDispatch():
            tensor.data.copy_(torch.tensor(numbers, device="cpu").view(tensor.shape))
