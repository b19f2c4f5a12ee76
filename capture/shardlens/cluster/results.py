"""Computes what a rank receives in a collective from what the members sent."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence

import torch

from shardlens.cluster.calls import Call

Pieces = list[bytes]

_COMBINE: dict[str, Callable[[torch.Tensor, torch.Tensor], torch.Tensor]] = {
    "min": torch.minimum,
    "max": torch.maximum,
    "band": torch.bitwise_and,
    "bor": torch.bitwise_or,
    "bxor": torch.bitwise_xor,
    "product": torch.mul,
}


def sources_of(call: Call, position: int, size: int) -> Sequence[int]:
    """The members without whose calls the one at `position` cannot have its result."""
    if call.kind in ("broadcast", "scatter"):
        return (call.peer,)
    if call.kind in ("gather", "reduce") and position != call.peer:
        return ()
    return range(size)


def combine(
    call: Call, index: int, senders: Sequence[Call | None], slots: Sequence[int]
) -> Pieces | None:
    """Part `index` of a result. Of a sender with a piece for each member, its slot is taken."""
    is_split = call.kind in ("scatter", "all_to_all", "reduce_scatter")
    pieces = []
    for sender, slot in zip(senders, slots, strict=True):
        sent = sender.parts[index].pieces if sender and sender.parts else None
        if not sent:
            return None
        pieces.append(sent[slot if is_split else 0])
    dtype = call.parts[index].dtype if call.parts else None
    return [_reduce(call.reduce, dtype, pieces)] if call.reduce and dtype else pieces


def to_bytes(tensor: torch.Tensor) -> bytes:
    """The elements in order. NumPy may be absent, and lacks bfloat16."""
    dense = torch._C.TensorBase.cpu(tensor.detach().resolve_conj().resolve_neg()).contiguous()
    return ctypes.string_at(dense.data_ptr(), dense.numel() * dense.element_size())


def from_bytes(data: bytes, dtype: torch.dtype) -> torch.Tensor:
    return torch.frombuffer(bytearray(data), dtype=dtype)


def _reduce(reduction: str, dtype: torch.dtype, pieces: Pieces) -> bytes:
    """Every member takes the same order, and so gets the same bits."""
    if len({len(piece) for piece in pieces}) > 1 or not pieces[0]:
        return b""
    copies: dict[bytes, int] = {}
    for piece in pieces:
        copies[piece] = copies.get(piece, 0) + 1
    is_narrow = dtype.is_floating_point and dtype.itemsize < 4
    terms = [
        _repeat(
            reduction, from_bytes(piece, dtype).to(torch.float32 if is_narrow else dtype), count
        )
        for piece, count in copies.items()
    ]
    total = functools.reduce(_COMBINE.get(reduction, torch.add), terms)
    if reduction == "avg":
        rounding = None if dtype.is_floating_point or dtype.is_complex else "trunc"
        total = total.div(len(pieces), rounding_mode=rounding)
    return to_bytes(total.to(dtype))


def _repeat(reduction: str, term: torch.Tensor, count: int) -> torch.Tensor:
    """The reduction of `count` equal terms: thousands of ranks may mirror one."""
    if reduction == "bxor":
        return term if count % 2 else torch.zeros_like(term)
    if count == 1 or term.dtype == torch.bool:
        return term
    if reduction == "product":
        return term**count
    return term if reduction in _COMBINE else term * count
