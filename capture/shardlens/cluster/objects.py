"""Collectives on Python objects. Each is one call, whatever tensors torch would send for it."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import pickle
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from shardlens.cluster.backends import Backends
from shardlens.cluster.calls import ANY, Part, Result
from shardlens.cluster.peers import Peers
from shardlens.cuda.devices import disguised
from shardlens.cuda.marks import mark_of
from shardlens.patching.patches import Function, Patches

Arguments = dict[str, Any]


class Objects:
    def __init__(self, peers: Peers, backends: Backends) -> None:
        self.is_live: Callable[[], bool] = lambda: True
        """Whether the calling thread is part of the run."""
        self.record: Callable[[str, str, dist.ProcessGroup, int], None] = lambda *_: None
        """Gets the name, kind, group and peer (a global rank) of each call, when it has ended."""
        self.is_shape_only: Callable[[torch.Tensor], bool] = lambda _: False
        self._peers = peers
        self._backends = backends
        self._private_channel = ""

    def install(self, patches: Patches) -> None:
        for name, kind, role, exchange in (
            ("all_gather_object", "all_gather", "", self._gather),
            ("gather_object", "gather", "dst", self._gather),
            ("broadcast_object_list", "broadcast", "src", self._broadcast),
            ("scatter_object_list", "scatter", "src", self._scatter),
            ("send_object_list", "send", "dst", self._send),
            ("recv_object_list", "recv", "src", self._receive),
        ):
            call = functools.partial(self._call, kind, role, exchange)
            patches.wrap(f"torch.distributed.distributed_c10d:{name}", call, everywhere=True)

    def exchange(
        self,
        name: str,
        kind: str,
        group: dist.ProcessGroup,
        peer: int = ANY,
        sent: list[Any] | None = None,
        receives: bool = True,
    ) -> tuple[list[Any] | None, Result]:
        """Returns the objects that arrived, if any did. `peer` is a position in the group."""
        peers = self._peers
        part = Part(None, sent and [self._pack(each) for each in sent], ANY if receives else 0)
        channel = self._private_channel or self._backends.for_objects(group)
        result = peers.meet(group, channel, kind, peer=peer, parts=[part])
        if not self._private_channel:
            peer = result.source if kind == "recv" else peer
            self.record(name, kind, group, ANY if peer == ANY else peers.name_of(group).ranks[peer])
        pieces = result.received[0] if result.received else None
        return pieces and [pickle.loads(piece) for piece in pieces], result

    @contextlib.contextmanager
    def among_running_ranks(self, channel: str) -> Iterator[None]:
        """The calls of the block are not recorded, and leave out the members that do not run."""
        outer, self._private_channel = self._private_channel, channel
        try:
            yield
        finally:
            self._private_channel = outer

    def _call(
        self, kind: str, role: str, handle: Function, original: Function, /, *args: Any, **kw: Any
    ) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return original(*args, **kw)
        given = inspect.signature(original).bind(*args, **kw).arguments
        if c10d._rank_not_in_group(given.get("group")) or not self.is_live():
            return original(*args, **kw)
        group = given.get("group") or c10d._get_default_group()
        peer, rank = given.get(f"group_{role}"), given.get(role)
        if peer is None and (rank is not None or (role and kind != "recv")):
            peer = dist.get_group_rank(group, rank or 0)
        if kind == "recv" and peer is None:
            self._backends.refuse_any_source(self._backends.for_objects(group))
        name, peer = original.__name__, ANY if peer is None else peer

        def exchange(sent: list[Any] | None, receives: bool) -> tuple[list[Any] | None, Result]:
            arrived, result = self.exchange(name, kind, group, peer, sent, receives)
            if receives and arrived is None:
                self._peers.note_missing(name)
            self._peers.guessed_objects |= receives and result.made_up and not self._private_channel
            return arrived, result

        return handle(given, exchange, group, peer in (ANY, group.rank()))

    def _gather(self, given: Arguments, exchange: Function, group: Any, is_root: bool) -> None:
        results: Any = given.get("object_list", given.get("object_gather_list"))
        if is_root and not results:
            raise ValueError("the rank that gathers must pass a list with a place for each rank")
        arrived, _ = exchange([given["obj"]], is_root)
        if arrived and self._private_channel:
            results[:] = [arrived[position] for position in self._running(group)]
        else:
            for position, value in enumerate(arrived or ()):
                results[position] = value

    def _broadcast(self, given: Arguments, exchange: Function, _: Any, is_root: bool) -> None:
        objects = given["object_list"]
        arrived, _ = exchange([list(objects)] if is_root else None, not is_root)
        if arrived:
            objects[:] = arrived[0]

    def _scatter(self, given: Arguments, exchange: Function, group: Any, is_root: bool) -> None:
        shares = given.get("scatter_object_input_list") if is_root else None
        if shares and self._private_channel:
            by_position = dict(zip(self._running(group), shares, strict=False))
            shares = [by_position.get(position) for position in range(group.size())]
        if is_root and len(shares or ()) != group.size():
            raise ValueError("the rank that scatters must pass a list with an object for each rank")
        arrived, _ = exchange(shares, True)
        if arrived:
            given["scatter_object_output_list"][0] = arrived[0]

    def _send(self, given: Arguments, exchange: Function, *_: Any) -> None:
        exchange([list(given["object_list"])], False)

    def _receive(self, given: Arguments, exchange: Function, group: Any, _: bool) -> int:
        arrived, result = exchange(None, True)
        if arrived:
            given["object_list"][:] = arrived[0]
        return self._peers.name_of(group).ranks[result.source]

    def _running(self, group: dist.ProcessGroup) -> list[int]:
        members = enumerate(self._peers.name_of(group).ranks)
        return [position for position, rank in members if rank in self._peers.running]

    def _pack(self, value: Any) -> bytes:
        buffer = io.BytesIO()
        with torch._C._DisableTorchDispatch():
            _Pickler(buffer, self.is_shape_only).dump(value)
        return buffer.getvalue()


class _Pickler(pickle.Pickler):
    """Pickles as torch's collectives would, but a shape-only tensor stays one."""

    def __init__(self, file: io.BytesIO, is_shape_only: Callable[[torch.Tensor], bool]) -> None:
        super().__init__(file)
        self._is_shape_only = is_shape_only

    def reducer_override(self, value: Any) -> Any:
        if type(value) is torch.Tensor and self._is_shape_only(value):
            mark = mark_of(value)
            return _empty, (tuple(value.shape), value.dtype, mark and disguised(mark))
        return NotImplemented


def _empty(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device | None) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device=device)
