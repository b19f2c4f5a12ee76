"""Remembers DTensor's sharding decisions from one run to the next.

Choosing an op's placements takes milliseconds, and three quarters of a small model's run. A
decision depends on the op, its arguments' specs and torch's rules, none of which an edit changes.
"""

from __future__ import annotations

import contextlib
import io
import pickle
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from shardlens.patching import resolution
from shardlens.patching.patches import Patches
from shardlens.patching.table.worker import DECISIONS, PROPAGATOR
from shardlens.record.recorder import Recorder
from shardlens.record.values import SPEC_FIELDS
from shardlens.worker.warm.foreach import decide_once_per_column
from shardlens.worker.warm.shared_log import SharedLog

_RULE_TABLES = ("op_to_rules", "op_strategy_funcs", "op_single_dim_strategy_funcs")
_SCALARS = {type(None), bool, int, float, str}
_SCALARS |= {torch.dtype, torch.layout, torch.memory_format}

Places = list[DeviceMesh | torch.device]
"""The meshes and devices among an op's arguments. Each rank has its own, in the same order."""


class _Unrepeatable(Exception):
    """The decision involves something that does not mean the same in another run."""


def remember_decisions() -> None:
    """Call before the first fork. Does nothing on a torch that decides elsewhere."""
    if not resolution.require(DECISIONS):
        return
    patches, path = Patches(), f"torch.distributed.tensor:{PROPAGATOR}"
    propagator = DTensor._op_dispatcher.sharding_propagator
    tables = [getattr(propagator, n) for n in _RULE_TABLES if resolution.exists(f"{path}.{n}")]
    decisions = _Decisions(propagator.propagate_op_sharding_non_cached, tables)
    decide = decide_once_per_column(decisions.decide)
    patches.set(f"{path}.propagate_op_sharding_non_cached", decide)
    patches.replace(f"{path}.propagate_op_sharding", lambda cache: type(cache)(decide))


class _Decisions:
    def __init__(self, propagate: Callable[[Any], Any], tables: list[dict[Any, Any]]) -> None:
        self._propagate = propagate
        self._tables = tables
        self._torchs_rules = [dict(table) for table in self._tables]
        self._log = SharedLog()

    def decide(self, schema: Any) -> Any:
        places: Places = []
        try:
            key = self._key(schema, places)
        except _Unrepeatable:
            return self._decide_unrecorded(schema)
        # Ranks that run side by side meet the same op at the same time.
        with self._log.turn(key):
            return self._recall_or_decide(key, schema, places)

    def _recall_or_decide(self, key: str, schema: Any, places: Places) -> Any:
        # A decision that rewrites sizes into local ones holds for one place in the mesh.
        local_key = f"{key} at {[mesh.get_coordinate() for mesh in _meshes_in(places)]}"
        known = self._log.get(key) or self._log.get(local_key)
        if known:
            return _Reader(known, places).load()
        decision = self._decide_unrecorded(schema)
        try:
            data = _Writer(places).write(decision)
        except (_Unrepeatable, pickle.PicklingError, TypeError, AttributeError):
            return decision
        self._log.add(local_key if decision.use_val_from_redistribute_schema else key, data)
        return decision

    def _decide_unrecorded(self, schema: Any) -> Any:
        """Some rules compute with tensors of indices, which a run that recalls would not show."""
        recorder = next(
            (m for m in _get_current_dispatch_mode_stack() if type(m) is Recorder), None
        )
        with recorder.pausing() if recorder else contextlib.nullcontext():
            return self._propagate(schema)

    def _key(self, schema: Any, places: Places) -> str:
        op = schema.op
        pairs = list(zip(self._tables, self._torchs_rules, strict=True))
        if any(op in table for table in self._tables):
            untouched = all(table.get(op) is rules.get(op) for table, rules in pairs)
        else:
            # torch decomposes the op, and may use any rule.
            untouched = all(table == rules for table, rules in pairs)
        if op.namespace != "aten" or not untouched:
            raise _Unrepeatable
        arguments = _describe([schema.args_schema, list(schema.kwargs_schema.items())], places)
        shapes = [(mesh.device_type, mesh.shape) for mesh in _meshes_in(places)]
        # The simulation's CUDA kernels can give an op other strides than the CPU's do.
        cuda = torch._C._dispatch_has_kernel_for_dispatch_key("aten::_fused_rms_norm", "CPU")
        return f"{op} {arguments} {shapes} {torch.get_default_dtype()} {cuda}"


def _describe(value: Any, places: Places) -> Any:
    if type(value) in _SCALARS:
        return value
    if type(value) is torch.device:
        return value.type, _position(value, places)
    if isinstance(value, list | tuple):
        return [_describe(item, places) for item in value]
    if not isinstance(value, DTensorSpec) or value.tensor_meta is None:
        raise _Unrepeatable
    # An embedding's pending sum carries a mask that ops share by identity.
    if any(hasattr(placement, "mask_buffer") for placement in value.placements):
        raise _Unrepeatable
    meta = _describe(tuple(value.tensor_meta), places)
    return _position(value.mesh, places), [getattr(value, name) for name in SPEC_FIELDS], meta


def _position(place: DeviceMesh | torch.device, places: Places) -> int:
    if place not in places:
        places.append(place)
    return places.index(place)


def _meshes_in(places: Places) -> list[DeviceMesh]:
    return [place for place in places if isinstance(place, DeviceMesh)]


class _Writer(pickle.Pickler):
    """Meshes and devices are written as their positions among those of the arguments."""

    def __init__(self, places: Places) -> None:
        self._buffer = io.BytesIO()
        super().__init__(self._buffer)
        self._places = places

    def write(self, decision: Any) -> bytes:
        self.dump(decision)
        return self._buffer.getvalue()

    def persistent_id(self, value: Any) -> int | str | None:
        if type(value) in (DeviceMesh, torch.device):
            if value not in self._places:
                raise _Unrepeatable
            return self._places.index(value)
        return str(value) if isinstance(value, torch._ops.OpOverload) else None

    def reducer_override(self, value: Any) -> Any:
        """Both classes hold hashes, which depend on the mesh."""
        if type(value) is DTensorSpec:
            return _spec, (vars(value) | {"_hash": None},)
        if type(value) is OpSchema:
            return OpSchema, (value.op, value.args_schema, value.kwargs_schema, value.schema_info)
        if hasattr(value, "is_partial") and not isinstance(value, type):
            # Subclasses of the C++ placements do not all survive pickling.
            copy = pickle.loads(pickle.dumps(value))
            if type(copy) is not type(value) or repr(copy) != repr(value):
                raise _Unrepeatable
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, places: Places) -> None:
        super().__init__(io.BytesIO(data))
        self._places = places

    def persistent_load(self, name: int | str) -> Any:
        if isinstance(name, int):
            return self._places[name]
        namespace, packet, overload = name.split(".")
        return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def _spec(fields: dict[str, Any]) -> DTensorSpec:
    spec = object.__new__(DTensorSpec)
    vars(spec).update(fields)
    return spec
