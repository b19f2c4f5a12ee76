"""Runs an unsharded module in a rank's process, on the full parameters and inputs."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_unflatten

from shardlens.jobs.validate.errors import Incomparable, Limit, first_line, is_own_fault, own_fault
from shardlens.jobs.validate.recording.observer import Observer
from shardlens.jobs.validate.recording.shards import local_of
from shardlens.jobs.validate.recording.top_level import Followed, Template
from shardlens.jobs.validate.references.unsharding import Journal, slots_of
from shardlens.patching.limit import SimulationLimit
from shardlens.tensors.operators import tensors_in

Tensors = dict[str, torch.Tensor]
Shown = dict[str, Any]
"""A `moment` of the reference's trace, and its `tensor`."""

_HOW_TO_NAME = (
    '`reference = "module:function"` names a function that returns the unsharded nn.Module'
)


class ReferenceRun:
    """The calls of one replica: first `forward` for each, then one `backward`."""

    def __init__(
        self, module: nn.Module, followed: Followed, observer: Observer, sharded: bool
    ) -> None:
        """A module that is still `sharded`, over one rank, takes DTensors where it took them."""
        self._module = module
        self._followed = followed
        self._observer = observer
        self._sharded = sharded
        self._outputs: list[list[torch.Tensor]] = []
        self._filled: Tensors = {}
        self._filled_at_calls: list[Tensors] = []
        self._members = followed.members if sharded else _members_of(module)
        for member in self._members.values():
            member.grad = None
        # What FSDP has left gathered would hide the numbers that are filled in.
        for part in module.modules():
            if isinstance(part, FSDPModule):
                part.reshard()

    def forward(
        self, call: int, members: Tensors, inputs: list[torch.Tensor], journal: Journal
    ) -> list[Shown]:
        template = self._followed.templates[min(call, len(self._followed.templates) - 1)]
        if len(inputs) != len(tensors_in(template.leaves)):
            raise Incomparable("it is called with other arguments there")
        for module, settings in template.settings:
            vars(module).update(settings)
        journal.restore_counts()
        if self._module is not self._followed.module:
            self._module.train(self._followed.module.training)
        for name, value in members.items():
            self._fill(name, value)
        self._filled_at_calls.append(dict(self._filled))
        with _modes_of(template):
            args, kwargs = self._arguments(template, inputs)
            with users_code():
                result = self._module(*args, **kwargs)
            outputs = tensors_in(tree_leaves(result))
            outputs = [t.to_local() if isinstance(t, DTensor) else t for t in outputs]
        self._outputs.append(outputs)
        return list(map(self._show, outputs))

    def backward(self, tangents: list[dict[int, torch.Tensor]]) -> dict[str, Shown]:
        calls = zip(self._outputs, tangents, self._filled_at_calls, strict=True)
        for outputs, given, filled in calls:
            # A later call, such as an evaluation after the update, had other weights.
            for name, value in filled.items():
                if given and value is not self._filled[name]:
                    self._fill(name, value)
            starts = {
                id(outputs[i]): (outputs[i], tangent.to(outputs[i])) for i, tangent in given.items()
            }
            with users_code():
                for output, tangent in starts.values():
                    # What reached an output includes what the module itself sent there.
                    output.register_hook(lambda _, tangent=tangent: tangent)
                if starts:
                    torch.autograd.backward(*zip(*starts.values(), strict=True))
        leaves = {name: member for name, member in self._members.items() if member.is_leaf}
        return {name: self._show(t.grad) for name, t in leaves.items() if t.grad is not None}

    def _fill(self, name: str, value: torch.Tensor) -> None:
        member = self._members.get(name)
        if member is None:
            return
        if member.shape != value.shape:
            raise Incomparable(f"`{name}` has the shape {list(member.shape)} there")
        with torch.no_grad():
            local_of(member).data.copy_(value)
        self._filled[name] = value

    def _arguments(self, template: Template, inputs: list[torch.Tensor]) -> Any:
        values = iter(inputs)

        def like(old: torch.Tensor) -> torch.Tensor:
            new = next(values).to(device=local_of(old).device)
            new = new.requires_grad_().clone() if old.requires_grad else new
            if self._sharded and isinstance(old, DTensor):
                return DTensor.from_local(new, old.device_mesh, old.placements)
            return new

        leaves = [like(v) if isinstance(v, torch.Tensor) else v for v in template.leaves]
        return tree_unflatten(leaves, template.structure)

    def _show(self, tensor: torch.Tensor) -> Shown:
        return {"tensor": self._observer.copy_of(tensor), "moment": self._observer.moment(tensor)}


@contextlib.contextmanager
def users_code() -> Iterator[None]:
    """It may well need what an unsharded run lacks, so its errors only rule the reference out."""
    try:
        yield
    except SimulationLimit as limit:
        raise Incomparable(limit.message) from limit
    except Incomparable:
        raise
    except Exception as error:
        if is_own_fault(error):
            raise own_fault(error) from error
        raise Incomparable("its code does not run without the other ranks") from error


def unshard(followed: Followed, journal: Journal) -> nn.Module:
    """Turns the script's module back into a plain one, whose numbers are yet to be filled in."""
    journal.undo()
    fresh: dict[int, torch.Tensor] = {}
    for slot in slots_of(followed.module):
        old = followed.members.get(slot.name, slot.table[slot.key])
        if id(old) not in fresh:
            fresh[id(old)] = _blank(old, journal.compute_dtype(slot), local_of(old).device)
        slot.table[slot.key] = fresh[id(old)]
    wrapped = isinstance(followed.module, nn.parallel.DistributedDataParallel)
    return followed.module.module if wrapped else followed.module


def build_named(reference: str, followed: Followed, names: list[str]) -> nn.Module:
    """Calls the target's `reference`. `names` are the members that the sharded run supplies."""
    module_name, _, function = reference.partition(":")
    main = sys.modules["__main__"]
    is_script = Path(main.__file__ or "").stem == module_name
    try:
        module = getattr(main if is_script else importlib.import_module(module_name), function)()
    except Exception as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        raise Limit(f"the reference `{reference}` failed: {cause}", _HOW_TO_NAME) from error
    if not isinstance(module, nn.Module):
        raise Limit(f"the reference `{reference}` returned a {type(module).__name__}", _HOW_TO_NAME)
    device = local_of(next(iter(followed.members.values()))).device
    fresh: dict[int, torch.Tensor] = {}
    for slot in list(slots_of(module)):
        old = slot.table[slot.key]
        if slot.name in names:
            slot.table[slot.key] = fresh.setdefault(id(old), _blank(old, None, device))
        elif slot.table is slot.owner._parameters:
            raise Incomparable(f"the sharded model has no parameter `{slot.name}`")
        else:
            slot.table[slot.key] = old.to(device)
    return module


def _members_of(module: nn.Module) -> Tensors:
    return {slot.name: slot.table[slot.key] for slot in slots_of(module)}


def _blank(old: torch.Tensor, dtype: torch.dtype | None, device: torch.device) -> torch.Tensor:
    dtype = dtype if dtype and old.is_floating_point() else old.dtype
    blank = torch.empty(old.shape, dtype=dtype, device=device)
    return nn.Parameter(blank, old.requires_grad) if isinstance(old, nn.Parameter) else blank


def _modes_of(template: Template) -> contextlib.ExitStack:
    modes = contextlib.ExitStack()
    modes.enter_context(torch.set_grad_enabled(template.grad_enabled))
    for device, dtype in template.autocast.items():
        modes.enter_context(torch.autocast(device, dtype))
    return modes
