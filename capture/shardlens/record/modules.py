"""Gives modules their ids and paths, and tensors their roles."""

from __future__ import annotations

import inspect
import weakref
from types import CodeType

import torch
from torch import nn

from shardlens.patching import resolution
from shardlens.patching.table.record import WRAPPED_MODULES
from shardlens.record.stacks import NONE, Stacks
from shardlens.record.values import Values
from shardlens.record.writer import Writer

# The attributes under which wrappers keep the module that the user knows.
_WRAPPED = {target.path.rpartition("/")[2] for target in WRAPPED_MODULES.each_target()}


def forward_code(kind: type[nn.Module]) -> CodeType | None:
    """A TorchScript module's class has no `forward` to show."""
    forward = getattr(kind, "forward", None)
    return forward and getattr(inspect.unwrap(forward), "__code__", None)


class Modules:
    def __init__(self, writer: Writer, stacks: Stacks, values: Values) -> None:
        resolution.require(WRAPPED_MODULES)
        self._writer = writer
        self._stacks = stacks
        self._values = values
        self._ids: dict[int, int] = {}
        self._modules: list[weakref.ref[nn.Module]] = []
        self._paths: dict[int, str] = {}
        self._roles: dict[tuple[int, str], tuple[int, str]] = {}
        self._definitions: dict[type, int] = {}

    def id(self, module: nn.Module) -> int:
        """A module has no path until a tree that holds it is named."""
        index = self.known_id(module)
        if index == NONE:
            index = self._ids[id(module)] = len(self._modules)
            self._modules.append(weakref.ref(module))
            self._describe(module, index, "", NONE)
        return index

    def known_id(self, module: nn.Module) -> int:
        """NONE for a module that has not been seen."""
        index = self._ids.get(id(module), NONE)
        return index if index != NONE and self._modules[index]() is module else NONE

    def name_tree(self, module: nn.Module) -> None:
        """Takes a module that is called from outside any other as a root, unless it has one."""
        if self.id(module) not in self._paths:
            self._name(module, "", NONE, set())

    def name_the_rest(self) -> None:
        """Names the modules that were seen but never called."""
        unnamed = [module for index, module in self.alive() if index not in self._paths]
        children = {id(child) for module in unnamed for child in module._modules.values()}
        for module in unnamed:
            if id(module) not in children:
                self.name_tree(module)

    def alive(self) -> list[tuple[int, nn.Module]]:
        modules = ((index, reference()) for index, reference in enumerate(self._modules))
        # A module whose constructor raised early has no members.
        return [(i, m) for i, m in modules if m is not None and "_modules" in vars(m)]

    def parameters(self) -> list[tuple[int, str, torch.Tensor]]:
        """The module, full name and tensor of each parameter of the named modules."""
        return [
            (index, self._join(index, name), parameter)
            for index, module in self.alive()
            if index in self._paths
            for name, parameter in module._parameters.items()
            if parameter is not None
        ]

    def note_members(self, module: nn.Module, index: int) -> None:
        """Writes the roles of a module's own tensors. FSDP2 swaps them for each forward."""
        for kind, members in (("parameter", module._parameters), ("buffer", module._buffers)):
            for name, tensor in members.items():
                if tensor is not None:
                    self.role(tensor, kind, self._join(index, name), index)

    def role(
        self, tensor: torch.Tensor, kind: str, name: str, module: int = NONE
    ) -> tuple[int, str]:
        """A value keeps the first module and name that it gets in a role. Returns those."""
        value = self._values.of(tensor).id
        if (value, kind) not in self._roles:
            self._roles[value, kind] = module, name
            record = {"value": value, "kind": kind, "name": name, "module": module}
            self._writer.write("role", record)
        return self._roles[value, kind]

    def _join(self, index: int, name: str) -> str:
        path = self._paths.get(index)
        return f"{path}.{name}" if path else name

    def _name(self, module: nn.Module, path: str, parent: int, seen: set[int]) -> None:
        index = self.id(module)
        if index in seen:
            return
        seen.add(index)
        self._paths[index] = path
        self._describe(module, index, path, parent)
        self.note_members(module, index)
        for name, child in module._modules.items():
            if child is not None and "_modules" in vars(child):
                self._name(
                    child, path if name in _WRAPPED else self._join(index, name), index, seen
                )

    def _describe(self, module: nn.Module, index: int, path: str, parent: int) -> None:
        kind = type(module)
        if kind not in self._definitions:
            code = forward_code(kind)
            self._definitions[kind] = self._stacks.definition(code) if code else NONE
        # `fully_shard` derives a class FSDPBlock from Block.
        name = kind.__name__
        if name == f"FSDP{kind.__bases__[-1].__name__}":
            name = kind.__bases__[-1].__name__
        forward = self._definitions[kind]
        record = {"id": index, "path": path, "class": name, "parent": parent, "forward": forward}
        self._writer.write("module", record)
