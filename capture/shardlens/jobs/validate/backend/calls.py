"""Spells a trace's calls for the backend."""

from __future__ import annotations

import functools
from typing import Any

import torch

from shardlens.jobs.validate.backend.program import Argument, ArgumentKind, Call
from shardlens.record.values import short_dtype

_DTYPES = {short_dtype(each): each for each in vars(torch).values() if type(each) is torch.dtype}
_ENUMERATORS = {
    "strided": 0,
    "contiguous_format": 0,
    "preserve_format": 1,
    "channels_last": 2,
    "channels_last_3d": 3,
}
_DEFAULT = Argument(ArgumentKind.DEFAULT)


class ObjectArgument(Exception):
    """An argument, such as a generator, exists only in the process that ran. Gives its class."""


def spell_call(record: dict[str, Any], dtype: str | None = None) -> Call:
    """`dtype` is that of a factory's result, which the script's default may have chosen."""
    namespace, name, overload = record["name"].split(".")
    schema = getattr(getattr(getattr(torch.ops, namespace), name), overload)._schema
    given = dict(zip(record["names"], record["args"], strict=True), **record["kwargs"])
    if dtype:
        given["dtype"] = {"dtype": dtype}
    names = [argument.name for argument in schema.arguments]
    arguments = tuple(_spell(given[name]) if name in given else _DEFAULT for name in names)
    return Call(schema.name, schema.overload_name, arguments)


def object_argument(record: dict[str, Any]) -> str | None:
    """The class of an argument that keeps the call from being made again."""
    try:
        _spell([*record["args"], *record["kwargs"].values()])
    except ObjectArgument as error:
        return str(error)
    return None


@functools.cache
def dtype_code(short_name: str) -> int:
    with torch._C._DisableTorchDispatch():
        return int(torch.ops.prim.dtype(torch.empty(0, dtype=_DTYPES[short_name], device="cpu")))


def _spell(value: Any) -> Argument:
    match value:
        case None:
            return Argument(ArgumentKind.NONE)
        case bool():
            return Argument(ArgumentKind.BOOL, int(value))
        case int():
            return Argument(ArgumentKind.INTEGER, value)
        case float():
            return Argument(ArgumentKind.REAL, real=float(value))
        case str():
            return Argument(ArgumentKind.TEXT, text=str(value))
        case list():
            return Argument(ArgumentKind.LIST, items=tuple(map(_spell, value)))
        case {"tensor": position}:
            return Argument(ArgumentKind.TENSOR, position)
        case {"float": text}:
            return _spell(float(text))
        case {"dtype": name}:
            return Argument(ArgumentKind.INTEGER, dtype_code(name))
        case {"device": name}:
            return Argument(ArgumentKind.DEVICE, int(not name.startswith("cpu")))
        case {"layout": name} | {"memory_format": name} if name in _ENUMERATORS:
            return Argument(ArgumentKind.INTEGER, _ENUMERATORS[name])
        case {"object": text} if text.rstrip(")").endswith("j") and not text.isidentifier():
            parts = (_spell(complex(text).real), _spell(complex(text).imag))
            return Argument(ArgumentKind.COMPLEX, items=parts)
    ((kind, text),) = value.items()
    raise ObjectArgument(text if kind == "object" else kind)
