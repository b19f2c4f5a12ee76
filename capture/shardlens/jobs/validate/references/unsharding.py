"""Remembers what parallelizing did to each module, so that it can be undone."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_map_only

from shardlens.jobs.validate.recording.shards import ranks_of
from shardlens.patching.patches import Function, Patches
from shardlens.record.writer import Writer

_ABSENT = object()
_MEMBERS = ("_parameters", "_buffers")
# The attributes under which wrappers keep the module that the user knows.
_WRAPPED = {"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module"}


class Slot(NamedTuple):
    """Where a module tree keeps a parameter or a buffer."""

    name: str
    owner: nn.Module
    table: dict[str, Any]
    key: str


class _DataParallel(NamedTuple):
    ranks: tuple[int, ...]
    module: nn.Module
    policy: Any


def slots_of(module: nn.Module, prefix: str = "") -> Iterator[Slot]:
    """Names are those of the unwrapped model."""
    for table in (module._parameters, module._buffers):
        for key, member in table.items():
            if member is not None:
                yield Slot(prefix + key, module, table, key)
    wraps = isinstance(module, nn.parallel.DistributedDataParallel)
    for name, child in module._modules.items():
        if child is not None:
            yield from slots_of(child, prefix if wraps or name in _WRAPPED else f"{prefix}{name}.")


def unwrapped(module: nn.Module) -> nn.Module:
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = [child for name, child in module._modules.items() if name in _WRAPPED]
    return unwrapped(inner[0]) if inner else module


class Journal:
    def __init__(self, writer: Writer) -> None:
        self.op_ranges: list[tuple[int, int]] = []
        """The ops that were part of parallelizing."""
        self._writer = writer
        self._in_slots: dict[Any, torch.Tensor] = {}
        """What FSDP has put in the module for each of its parameters."""
        self._parallelized: set[nn.Module] = set()
        self._changes: list[tuple[nn.Module, dict[Any, Any] | None, Any, Any]] = []
        self._divided: list[tuple[nn.Module, str, int]] = []
        self._data_parallel: dict[nn.Module, _DataParallel] = {}
        self._divisors: dict[nn.Module, float] = {}
        self._mesh_sizes: set[int] = set()
        self._is_open = False

    def install(self, patches: Patches) -> None:
        tensor, fsdp = "torch.distributed.tensor", "torch.distributed.fsdp"
        patches.wrap(f"{tensor}.parallel:parallelize_module", self._parallelize, everywhere=True)
        patches.wrap(f"{tensor}:distribute_module", self._parallelize, everywhere=True)
        patches.wrap(f"{fsdp}:fully_shard", self._fully_shard, everywhere=True)
        patches.wrap(f"{fsdp}:FSDPModule.set_gradient_divide_factor", self._set_divisor)
        patches.wrap(f"{fsdp}._fully_shard._fsdp_param:FSDPParam._setattr_on_modules", self._swap)
        patches.wrap("torch.nn:Module.__setattr__", self._set_attribute)

    def members_of(self, module: nn.Module) -> dict[str, torch.Tensor]:
        """The parameters that get the gradients, and the buffers.

        After `unshard` or a forward pass, FSDP has gathered copies in the parameters' places.
        """
        owners = {id(tensor): owner for owner, tensor in self._in_slots.items()}
        found = {slot.name: slot.table[slot.key] for slot in slots_of(module)}
        return {
            name: owners[id(tensor)].sharded_param if id(tensor) in owners else tensor
            for name, tensor in found.items()
        }

    def averaging(self, top: nn.Module, slot: Slot) -> tuple[tuple[int, ...], float] | None:
        """The ranks over which a parameter's gradient is summed, and what it is divided by."""
        if found := self._data_parallel.get(slot.owner):
            return found.ranks, self._divisors.get(found.module, len(found.ranks))
        for module in top.modules():
            if isinstance(module, nn.parallel.DistributedDataParallel):
                ranks = tuple(torch.distributed.get_process_group_ranks(module.process_group))
                return ranks, len(ranks)
        return None

    def compute_dtype(self, slot: Slot) -> torch.dtype | None:
        """What FSDP's mixed precision casts a parameter to."""
        found = self._data_parallel.get(slot.owner)
        is_parameter = slot.table is slot.owner._parameters
        return found.policy.param_dtype if found and found.policy and is_parameter else None

    def undo(self) -> None:
        """Leaves every module as it was, but for its parameters, and with FSDP's casts."""
        while self._changes:
            module, table, key, old = self._changes.pop()
            if table is None:
                object.__setattr__(module, "__class__", old)
            elif old is _ABSENT:
                table.pop(key, None)
            else:
                table[key] = old
        for found in {found.module: found for found in self._data_parallel.values()}.values():
            if found.policy and found.module in self._parallelized:
                _cast_like_fsdp(found.module, found.policy)
        self._parallelized.clear()

    def restore_counts(self) -> None:
        """Scripts divide a count of heads by the size of the mesh."""
        for module, name, old in reversed(self._divided):
            if any(vars(module)[name] * size == old for size in self._mesh_sizes):
                vars(module)[name] = old

    def _parallelize(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        if given.get("device_mesh") is not None:
            self._mesh_sizes.add(given["device_mesh"].size())
        with self._watching([given["module"]]):
            return original(*args, **kwargs)

    def _fully_shard(self, original: Function, /, module: Any, *args: Any, **kwargs: Any) -> Any:
        modules = module if isinstance(module, list) else [module]
        with self._watching(modules):
            result = original(module, *args, **kwargs)
        mesh = kwargs.get("mesh")
        ranks = ranks_of(mesh) if mesh else tuple(range(torch.distributed.get_world_size()))
        for owner in modules:
            found = _DataParallel(ranks, owner, kwargs.get("mp_policy"))
            for member in owner.modules():
                self._data_parallel.setdefault(member, found)
        return result

    def _swap(self, original: Function, owner: Any, parameter: torch.Tensor) -> None:
        self._in_slots[owner] = parameter
        original(owner, parameter)

    def _set_divisor(self, original: Function, module: Any, factor: float) -> None:
        """FSDP would hide the factor in a reduction whose argument cannot be read back."""
        self._divisors[module] = factor
        original(module, factor)
        module.set_force_sum_reduction_for_comms(True)

    def _set_attribute(self, original: Function, module: nn.Module, name: str, value: Any) -> None:
        if type(value) is int and type(old := vars(module).get(name)) is int and old > value:
            self._divided.append((module, name, old))
        elif name == "__class__" and not self._is_open and _gathers_on_access(module, value):
            self._changes.append((module, None, None, type(module)))
        original(module, name, value)

    @contextlib.contextmanager
    def _watching(self, trees: list[nn.Module]) -> Iterator[None]:
        if self._is_open:
            yield
            return
        modules = [module for tree in trees for module in tree.modules()]
        classes = [type(module) for module in modules]
        tables = [(m, table, dict(table)) for m in modules for table in _tables_of(m)]
        self._is_open, first_op = True, self._writer.ops
        try:
            yield
        finally:
            self._is_open = False
            self.op_ranges.append((first_op, self._writer.ops))
        self._parallelized.update(modules)
        for module, kind in zip(modules, classes, strict=True):
            if type(module) is not kind:
                self._changes.append((module, None, None, kind))
        for module, table, before in tables:
            for key in before.keys() | table.keys():
                if table.get(key, _ABSENT) is not before.get(key, _ABSENT):
                    self._changes.append((module, table, key, before.get(key, _ABSENT)))


def _gathers_on_access(module: nn.Module, kind: type) -> bool:
    """SimpleFSDP gives a module a class in which each sharded parameter is a property."""
    return any(
        isinstance(parameter, DTensor) and isinstance(vars(kind).get(name), property)
        for name, parameter in module._parameters.items()
    )


def _tables_of(module: nn.Module) -> list[dict[Any, Any]]:
    """Its attributes, its submodules and its hooks."""
    attributes = vars(module)
    inner = [value for name, value in attributes.items() if name not in _MEMBERS]
    return [attributes, *(value for value in inner if isinstance(value, dict))]


def _cast_like_fsdp(module: nn.Module, policy: Any) -> None:
    def cast(values: Any, dtype: torch.dtype | None) -> Any:
        if dtype is None:
            return values
        return tree_map_only(
            torch.Tensor, lambda t: t.to(dtype) if t.is_floating_point() else t, values
        )

    if policy.cast_forward_inputs:
        module.register_forward_pre_hook(
            lambda _, *given: cast(given, policy.param_dtype), prepend=True, with_kwargs=True
        )
    module.register_forward_hook(lambda _, __, result: cast(result, policy.output_dtype))
