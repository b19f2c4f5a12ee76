"""Gives tensors their ids, and follows the storages under them.

Tensors are recognised through their storages. A weak reference to a tensor itself would make
`Module.to` fail, since `swap_tensors` refuses such tensors, and an attribute would be pickled.
"""

from __future__ import annotations

import ctypes
import dataclasses
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.nn.parameter import is_lazy

from shardlens.record.meshes import Meshes, describe_placement
from shardlens.record.simulation import Simulation
from shardlens.record.stacks import NONE
from shardlens.record.writer import Writer
from shardlens.tensors.operators import PLAIN_TENSORS
from shardlens.tensors.shape_only import is_large

MADE_UP = 1
META = 2
USUAL_TENSORS = {*PLAIN_TENSORS, DTensor}
"""To look a class up here is several times faster than `isinstance`."""
SPEC_FIELDS = [
    field.name
    for field in dataclasses.fields(DTensorSpec)
    if field.name not in ("mesh", "tensor_meta")
]
"""What a spec says of the placements, which differs between versions of torch."""

_Base = torch._C.TensorBase  # Its methods are not patched.
_SHORT_DTYPES = {"bool": "b8", "complex64": "c64", "complex128": "c128", "complex32": "c32"}
_PREFIXES = (("bfloat", "bf"), ("float8_", "f8"), ("float", "f"), ("uint", "u"), ("int", "i"))


class Storage:
    """A storage that is alive, and the tensors seen on it."""

    __slots__ = (
        "attributes",
        "id",
        "made_up",
        "meta",
        "reference",
        "shape_only",
        "size",
        "values",
        "was_detached",
    )

    def __init__(self, id: int, size: int, shape_only: bool, meta: bool) -> None:
        self.id = id
        self.size = size
        self.shape_only = shape_only
        self.made_up = shape_only
        self.meta = meta
        self.was_detached = False
        """A tensor on it that required a gradient has been detached."""
        self.values: dict[Hashable, Value] = {}
        self.reference: object = None
        self.attributes: dict[str, Any] = {}
        """Those of torch's object, which hold the mark of its device."""


class Value:
    __slots__ = ("id", "storage", "type")

    def __init__(self, id: int, type: int, storage: Storage) -> None:
        self.id = id
        self.type = type
        self.storage = storage


class Sharding:
    """One object for all specs that DTensor cannot tell apart."""

    __slots__ = ("type",)

    def __init__(self, type: int) -> None:
        self.type = type


class Values:
    """No method dispatches an op, so they can be called with or without the mode."""

    def __init__(self, writer: Writer, meshes: Meshes, simulation: Simulation) -> None:
        self._writer = writer
        self._meshes = meshes
        self._arena = simulation.arena
        self._devices = simulation.devices
        self.in_flight: dict[Storage, list[Any]] = {}
        """The collectives that are yet to write to each storage."""
        self._storages: dict[int, Storage] = {}
        self._types: dict[Hashable, int] = {}
        self._view_types: dict[tuple[int, int], int] = {}
        self._specs: dict[int, tuple[Any, Any, Any, Sharding]] = {}
        self._shardings: dict[Hashable, Sharding] = {}
        self._value_count = 0
        self._storage_count = 0
        self.resizes = 0
        """How many `resize` records have been written."""
        self.on_value: Callable[[Value, torch.Tensor], None] | None = None
        """Called when a plain tensor becomes a value."""

    def of(self, tensor: torch.Tensor, made_up: bool | None = None) -> Value:
        """`made_up` is None, but for what an op has just returned that is none of its operands."""
        if type(tensor) not in PLAIN_TENSORS:
            if type(tensor) is AsyncCollectiveTensor:
                tensor = tensor.elem
            elif isinstance(tensor, DTensor):
                local = self.of(tensor._local_tensor)
                return self.of_shard(self.sharding(tensor._spec), local)
        try:
            untyped = tensor.untyped_storage()
            key = (tensor.dtype, tensor.shape, tensor.stride())
        except (RuntimeError, ValueError):
            # Sparse and nested tensors, and the parameters of lazy modules.
            size = () if is_lazy(tensor) or tensor.is_nested else tensor.shape
            vague = self.type_without_strides(tensor.dtype, size)
            return self._define(vague, self._new_storage(0, False, False, True), 0, NONE)
        storage = self._storages.get(untyped._cdata)
        is_constant = False
        if storage is None:
            is_constant = made_up is None
            storage = self._follow(tensor, untyped)
            storage.made_up |= bool(made_up)
        type_id = self._types.get(key)
        if type_id is None:
            type_id = self._plain_type(key)
        offset = tensor.storage_offset()
        identity = (tensor._cdata, type_id, offset)
        # A result is new even if it has the address of a view that is gone.
        value = storage.values.get(identity) if made_up is None else None
        if value is None:
            value = storage.values[identity] = self._define(type_id, storage, offset, NONE)
            if self.on_value:
                self.on_value(value, tensor)
            if is_constant:
                self.digest(value, tensor)
        return value

    def of_view(self, view: torch.Tensor, call: int, base: Value) -> Value:
        """As `of` for a result. Equal calls on equal layouts give equal layouts."""
        storage, type_id = base.storage, self._view_types.get((call, base.type))
        if type_id is None or storage.reference is None:
            value = self.of(view, storage.made_up)
            if value.storage is storage and type(view) is torch.Tensor:
                self._view_types[call, base.type] = value.type
            return value
        offset = view.storage_offset()
        value = self._define(type_id, storage, offset, NONE)
        storage.values[view._cdata, type_id, offset] = value
        return value

    def of_spec(self, spec: Any, local: Value) -> Value:
        return self.of_shard(self.sharding(spec), local)

    def of_shard(self, sharding: Sharding, local: Value) -> Value:
        """A DTensor is its shard and its type, whatever object holds the two."""
        storage, identity = local.storage, (local.id, sharding.type)
        value = storage.values.get(identity)
        if value is None:
            value = storage.values[identity] = self._define(sharding.type, storage, 0, local.id)
        return value

    def sharding(self, spec: Any) -> Sharding:
        # DTensor's cache hands out the same specs again, and hashing one is slow.
        known = self._specs.get(id(spec))
        if known is None or known[1] is not spec.tensor_meta or known[2] is not spec.placements:
            sharding = self._find_sharding(spec)
            known = self._specs[id(spec)] = spec, spec.tensor_meta, spec.placements, sharding
        return known[3]

    def is_shape_only(self, tensor: torch.Tensor) -> bool:
        """Whether a plain tensor has no numbers that could be sent."""
        storage = self.of(tensor).storage
        return storage.shape_only or storage.meta or tensor.layout != torch.strided

    def storage_of(self, untyped: torch.UntypedStorage) -> Storage | None:
        return self._storages.get(untyped._cdata)

    def forget_storages(self) -> None:
        """From now on every tensor is a new value, on a new storage."""
        self._storages.clear()

    def resize(self, storage: Storage, size: int) -> None:
        if size != storage.size:
            storage.size = size
            self.resizes += 1
            self._writer.records.append(("resize", storage.id, size))

    def digest(self, value: Value, tensor: torch.Tensor) -> None:
        """Writes a fingerprint of the tensor's numbers, if they are real and not too many."""
        storage = value.storage
        unreal = storage.made_up or storage.meta or is_large(torch.int64, tensor.numel())
        unreal |= storage in self.in_flight
        if not unreal and type(unwrap(tensor)) in PLAIN_TENSORS:
            self._writer.write("digest", value.id, fingerprint(unwrap(tensor)), False)

    def digest_draw(self, value: Value, state: torch.Tensor) -> None:
        self._writer.write("digest", value.id, fingerprint(state), True)

    def type_without_strides(self, dtype: torch.dtype, shape: tuple[int, ...]) -> int:
        return self._plain_type((dtype, shape, (0,) * len(shape)))

    def _follow(self, tensor: torch.Tensor, untyped: torch.UntypedStorage) -> Storage:
        # A wrapper subclass has a storage without memory, like a meta tensor.
        kind = type(tensor)
        meta = tensor.is_meta or (kind not in PLAIN_TENSORS and has_own_dispatch(kind))
        size = 0 if meta else untyped.nbytes()
        on_host = meta or self._devices.is_host_memory(untyped)
        storage = self._new_storage(size, not meta and self._arena.holds(untyped), meta, on_host)
        storage.attributes = vars(untyped)
        address = untyped._cdata

        def freed(_: object) -> None:
            if self._storages.get(address) is storage:
                del self._storages[address]
            storage.values.clear()
            storage.reference = None
            self.resize(storage, 0)

        storage.reference = weakref.ref(untyped, freed)
        self._storages[address] = storage
        return storage

    def _new_storage(self, size: int, shape_only: bool, meta: bool, on_host: bool) -> Storage:
        self._writer.records.append(("storage", size, on_host))
        self._storage_count += 1
        return Storage(self._storage_count - 1, size, shape_only, meta)

    def _define(self, type: int, storage: Storage, offset: int, local: int) -> Value:
        flags = MADE_UP * storage.made_up + META * storage.meta
        self._writer.records.append(("value", type, storage.id, offset, local, flags))
        self._value_count += 1
        return Value(self._value_count - 1, type, storage)

    def _plain_type(self, key: tuple[Any, ...], **sharding: Any) -> int:
        dtype = key[0]
        if key not in self._types:
            # The ragged dimension of a nested tensor has no number.
            shape, strides = ([n if type(n) is int else 0 for n in each] for each in key[1:3])
            record = {"dtype": short_dtype(dtype), "item_bytes": dtype.itemsize}
            record |= {"shape": shape, "strides": strides, **sharding}
            self._types[key] = self._writer.define("type", record)
        return self._types[key]

    def _find_sharding(self, spec: Any) -> Sharding:
        meta, placements, mesh = spec.tensor_meta, spec.placements, self._meshes.mesh(spec.mesh)
        layout = (meta.dtype, tuple(meta.shape), tuple(meta.stride))
        rest = [getattr(spec, name) for name in SPEC_FIELDS]
        identity = (layout, id(spec.mesh), *map(type, placements), *rest)
        sharding = self._shardings.get(identity)
        if sharding is None:
            described = [describe_placement(placement) for placement in placements]
            key = (*layout, mesh, *map(str, placements))
            type_id = self._plain_type(key, mesh=mesh, placements=described)
            sharding = self._shardings[identity] = Sharding(type_id)
        return sharding


def has_own_dispatch(kind: Any) -> bool:
    return kind.__torch_dispatch__ is not torch._C._disabled_torch_dispatch_impl


def unwrap(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.elem if type(tensor) is AsyncCollectiveTensor else tensor


def short_dtype(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    shortened = (short + name[len(long) :] for long, short in _PREFIXES if name.startswith(long))
    return _SHORT_DTYPES.get(name) or next(shortened, name)


def fingerprint(tensor: torch.Tensor) -> str:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        dense = _Base.cpu(tensor.detach().resolve_conj().resolve_neg().contiguous())
        data = ctypes.string_at(_Base.data_ptr(dense), dense.nbytes)
    return hashlib.blake2b(data, digest_size=8).hexdigest()
