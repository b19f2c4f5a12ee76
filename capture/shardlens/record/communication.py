"""Carries out a rank's collectives on tensors, and records where it waits for them."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from shardlens.cluster.backends import NCCL, Backends
from shardlens.cluster.calls import ANY, Part, Result
from shardlens.cluster.collectives import group_of, reduction_name
from shardlens.cluster.peers import Peers
from shardlens.cluster.results import from_bytes, to_bytes
from shardlens.cluster.transfers import Transfer, check_sizes, peer_of, plan_transfers
from shardlens.cluster.work import Awaitable, Works
from shardlens.patching.patches import Function, Patches
from shardlens.record.values import Storage, Value, Values
from shardlens.record.writer import Writer
from shardlens.tensors.operators import Operator, tensors_in

# If one side of these has no numbers, neither has any member's result.
_SYMMETRIC = ("all_reduce", "all_gather", "reduce_scatter")

_TRACED_COLLECTIVES = "torch.distributed._functional_collectives:traceable_collective_remaps"


class Communication:
    """What a collective receives lands when the rank waits for it, or first uses the tensor."""

    def __init__(self, peers: Peers, backends: Backends, values: Values, writer: Writer) -> None:
        self.peers = peers
        self.writer = writer
        self.works = Works()
        self.in_flight: dict[Storage, list[Pending]] = values.in_flight
        self.on_landing: Callable[[Pending], None] = lambda _: None
        self._backends = backends
        self._values = values
        self._started: Pending | None = None
        self._batch: list[Pending] | None = None

    def install(self, patches: Patches) -> None:
        def run_batch(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_dynamo_compiling() or self._batch is not None:
                return original(*args, **kwargs)
            self._batch = []
            try:
                return original(*args, **kwargs)
            finally:
                self._end_batch()

        def start_batch(original: Function, /, *args: Any, **kwargs: Any) -> None:
            self._batch = []

        def end_batch(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            return self.works.create(self._end_batch(), [])

        self.works.install(patches)
        patches.wrap("torch.distributed.distributed_c10d:batch_isend_irecv", run_batch, True)
        patches.replace(_TRACED_COLLECTIVES, _with_patched_batch)
        patches.wrap("torch.distributed:ProcessGroup._start_coalescing", start_batch)
        patches.wrap("torch.distributed:ProcessGroup._end_coalescing", end_batch)

    def start(self, operator: Operator, arguments: dict[str, Any], infer: Callable[[], Any]) -> Any:
        """Returns the op's result. `infer` makes that of a functional collective."""
        assert operator.collective
        kind, sends, receives, _ = operator.collective
        backend = self._backends.for_call(operator, arguments)
        if not backend:
            raise self._backends.refusal(operator, arguments)
        if backend == NCCL:
            self._backends.refuse_as_nccl(operator, arguments)
        check_sizes(operator, arguments)
        result = None if receives or kind in ("send", "barrier") else infer()
        sent = tensors_in(arguments.get(sends))
        targets = tensors_in(arguments.get(receives) if result is None else result)
        is_real = [not self._values.is_shape_only(tensor) for tensor in (*sent, *targets)]
        transfers = None
        if kind == "barrier" or (all if kind in _SYMMETRIC else any)(is_real):
            transfers = plan_transfers(operator, arguments, result)
        reduction = reduction_name(arguments.get("reduce_op"))
        # The factor of a pre-multiplied sum cannot be read from torch.
        made_up = reduction == "premul_sum" or any(self._values.of(t).storage.made_up for t in sent)
        group = group_of(arguments)
        number = self.peers.start(
            group,
            backend,
            kind,
            reduction,
            peer_of(operator, arguments),
            0 if backend == NCCL else arguments.get("tag", 0),
            None if transfers is None else list(map(self._part, transfers)),
            made_up,
        )
        pending = self._started = Pending(self, number if kind != "send" else None, transfers)
        # Under NCCL the host does not wait either, so no file that it reads depends on this.
        pending.may_defer = transfers is None and kind in _SYMMETRIC and backend == NCCL
        pending.ranks = self.peers.name_of(group).ranks
        if kind == "all_gather" and result is None:
            is_live = any(tensor.requires_grad for tensor in sent)
            was_live = any(self._values.of(tensor).storage.was_detached for tensor in sent)
            pending.is_detached = was_live and not is_live
            # Unlike `no_grad`, the forward of an `autograd.Function` turns both modes off.
            is_in_function = not torch._C._is_fwd_grad_enabled()
            if torch.is_grad_enabled():
                pending.drops_gradient = is_live or was_live
            elif is_in_function:
                pending.drops_gradient = pending.is_detached
            else:
                pending.drops_gradient = is_live and not any(tensor.is_leaf for tensor in sent)
        pending.blocks = not arguments.get("async_op", True)
        pending.targets = [] if transfers and not transfers[0].receives else targets
        if result is None:
            return self.works.result_of(operator, arguments, pending)
        return result

    def recorded(self, op: int) -> None:
        """The collective that was started last has been written to the trace, as this op."""
        pending, self._started = self._started, None
        assert pending
        pending.op = op
        if pending.drops_gradient:
            self.writer.fact("gradient_dropped", op=op, detached=pending.is_detached)
        for tensor in pending.targets:
            storage = self._values.of(tensor).storage
            is_whole = tensor.nbytes == storage.size
            if storage not in pending.storages:
                self.in_flight.setdefault(storage, []).append(pending)
            pending.storages[storage] = is_whole or pending.storages.get(storage, False)
        pending.targets = []
        if self._batch is not None:
            self._batch.append(pending)
        elif pending.blocks:
            pending.wait()

    def before_use(self, operands: list[Value], waits: bool = False) -> None:
        """Native code such as DDP's waits unseen, so a use without a handle counts as a wait."""
        for operand in operands:
            for pending in tuple(self.in_flight.get(operand.storage, ())):
                if waits:
                    pending.wait()
                elif not self.works.is_held(pending):
                    self.writer.fact("handle_dropped", op=pending.op)
                    pending.wait()
                elif not pending.was_polled:
                    pending.poll()

    def _part(self, transfer: Transfer) -> Part:
        sends, receives = transfer
        is_shape_only = self._values.is_shape_only
        pieces = None if any(map(is_shape_only, sends)) else list(map(to_bytes, sends))
        wanted = 0 if any(map(is_shape_only, receives)) else sum(t.nbytes for t in receives)
        return Part((sends or receives)[0].dtype, pieces, wanted)

    def _end_batch(self) -> list[Awaitable]:
        batch, self._batch = self._batch or [], None
        if batch:
            self.writer.write("batch", batch[0].op, batch[-1].op)
        for pending in batch:
            if pending.blocks:
                pending.wait()
        return [*batch]


class Pending:
    """A collective that has been started."""

    def __init__(
        self, owner: Communication, number: int | None, transfers: list[Transfer] | None
    ) -> None:
        """A send has no `number`. Without `transfers`, no numbers move."""
        self.op = -1
        self.source = ANY
        self.ranks: Sequence[int] = ()
        self.blocks = self.may_defer = False
        self.drops_gradient = self.is_detached = False
        self.was_polled = False
        self.targets: list[torch.Tensor] = []
        self.storages: dict[Storage, bool] = {}
        """Those that it writes, and whether in whole."""
        self.receives = [each.receives for each in transfers or ()]
        self._owner = owner
        self._number = number
        self._is_awaited = self._is_watched = False

    def wait(self) -> None:
        if not self._is_awaited:
            self._is_awaited = True
            self._land(may_fail=False)
            source = ANY if self.source == ANY else self.ranks[self.source]
            self._owner.writer.write("wait", self.op, source)

    def poll(self) -> bool:
        self._land(may_fail=True)
        self.was_polled = True
        return self._number is None

    def watch(self) -> bool:
        if not self._is_watched:
            self._is_watched = True
            self._owner.writer.fact("watched", op=self.op)
        return self.poll()

    def give_future(self) -> None:
        self._owner.writer.fact("future", op=self.op)
        self.poll()

    def _land(self, may_fail: bool) -> None:
        owner = self._owner
        if self._number is None:
            return
        if self.may_defer and not may_fail:
            owner.peers.defer(self._number)
            result: Result | None = Result([])
        else:
            result = owner.peers.result(self._number, may_fail)
        if result is None:
            return
        self._number, self.source = None, result.source
        for tensors, pieces in zip(self.receives, result.received, strict=False):
            if pieces:
                with _unseen():
                    _fill(tensors, b"".join(pieces))
        is_true = bool(result.received) and None not in result.received and not result.made_up
        for storage, is_whole in self.storages.items():
            if not storage.shape_only:
                storage.made_up = not is_true or (storage.made_up and not is_whole)
            owner.in_flight[storage].remove(self)
            if not owner.in_flight[storage]:
                del owner.in_flight[storage]
        owner.on_landing(self)
        self.receives = []


def _fill(tensors: list[torch.Tensor], data: bytes) -> None:
    if not data:
        return
    pieces = from_bytes(data, tensors[0].dtype).split([tensor.numel() for tensor in tensors])
    for tensor, piece in zip(tensors, pieces, strict=True):
        # FSDP frees a storage by resizing it, and need not wait for a prefetch that it drops.
        if tensor.untyped_storage().nbytes():
            tensor.data.copy_(piece.view(tensor.shape))


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
        yield


def _with_patched_batch(traced: dict[Function, Function]) -> dict[Function, Function]:
    """Dynamo knows the collectives that it rewrites by identity."""
    patched = torch.distributed.batch_isend_irecv
    form = traced.get(inspect.unwrap(patched))
    return traced | {patched: form} if form else traced
