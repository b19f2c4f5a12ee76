"""Spells an operator's arguments for the backend."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardlens.jobs.validate.program import Argument, ArgumentKind, Call
from shardlens.tensors.operators import Operator

_ENUMERATORS = {
    torch.strided: 0,
    torch.contiguous_format: 0,
    torch.preserve_format: 1,
    torch.channels_last: 2,
    torch.channels_last_3d: 3,
}
_DEFAULT = Argument(ArgumentKind.DEFAULT)
_NONE = Argument(ArgumentKind.NONE)


class Unspeakable(Exception):
    """An argument, such as a generator or a Python object, exists only in the process that ran."""


def spell_call(operator: Operator, arguments: dict[str, Any]) -> tuple[Call, list[torch.Tensor]]:
    """The call, and the tensors that fill its holes."""
    tensors: list[torch.Tensor] = []
    spelled = tuple(
        _spell(arguments[name], tensors) if name in arguments else _DEFAULT
        for name in operator.names
    )
    schema = operator.function._schema
    return Call(schema.name, schema.overload_name, spelled), tensors


@functools.cache
def dtype_code(dtype: torch.dtype) -> int:
    with torch._C._DisableTorchDispatch():
        return torch.ops.prim.dtype(torch.empty(0, dtype=dtype, device="cpu"))


def _spell(value: Any, tensors: list[torch.Tensor]) -> Argument:
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return Argument(ArgumentKind.TENSOR, len(tensors) - 1)
    if value is None:
        return _NONE
    if isinstance(value, bool):
        return Argument(ArgumentKind.BOOL, int(value))
    if isinstance(value, int) and value.bit_length() < 64:
        return Argument(ArgumentKind.INTEGER, value)
    if isinstance(value, float):
        return Argument(ArgumentKind.REAL, real=float(value))
    if isinstance(value, list | tuple):
        return Argument(ArgumentKind.LIST, items=tuple(_spell(item, tensors) for item in value))
    if isinstance(value, str):
        return Argument(ArgumentKind.TEXT, text=value)
    if isinstance(value, complex):
        parts = (_spell(value.real, tensors), _spell(value.imag, tensors))
        return Argument(ArgumentKind.COMPLEX, items=parts)
    if isinstance(value, torch.dtype):
        return Argument(ArgumentKind.INTEGER, dtype_code(value))
    if isinstance(value, torch.device):
        return Argument(ArgumentKind.DEVICE, int(value.type != "cpu"))
    if isinstance(value, torch.layout | torch.memory_format) and value in _ENUMERATORS:
        return Argument(ArgumentKind.INTEGER, _ENUMERATORS[value])
    raise Unspeakable(type(value).__name__)
