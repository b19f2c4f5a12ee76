"""Names an exported graph's inputs and outputs from AOT's descriptors."""

from __future__ import annotations

import re
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd import descriptors as aot
from torch.utils import _pytree as pytree

from shardlens.jobs.export import pytrees
from shardlens.jobs.export.subject import Subject

_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


class Port(NamedTuple):
    role: str
    name: str
    tensor: Any = None
    """The script's own tensor, if it has one."""


class Signature:
    def __init__(self, subject: Subject) -> None:
        self._state = dict(subject.module.named_parameters(remove_duplicate=False))
        self._state |= subject.module.named_buffers(remove_duplicate=False)
        self.constants = {
            id(value): _WRAPPERS.sub("", f"{path}.{name}".lstrip("."))
            for path, module in subject.module.named_modules()
            for name, value in vars(module).items()
            if isinstance(value, torch.Tensor)
        }
        """The names of the tensors that are neither parameters nor buffers, by their `id`."""
        values = [*subject.args, *subject.kwargs.values()]
        with pytrees.containers_of((values, subject.result)):
            self._inputs = [
                leaf
                for name, value in zip(subject.argument_names(), values, strict=True)
                for leaf in _named_leaves(name, value)
            ]
            known = subject.result is not None
            self._outputs = _named_leaves("output", subject.result) if known else []

    def port(self, descriptor: Any) -> Port:
        """A gradient has the name of what it is the gradient of."""
        match descriptor:
            case aot.SubclassGetAttrAOTInput() | aot.SubclassGetAttrAOTOutput():
                base = self.port(descriptor.base)
                if descriptor.attr == "_local_tensor":
                    return base
                return base._replace(name=f"{base.name}.{descriptor.attr}")
            case aot.ParamAOTInput() | aot.BufferAOTInput():
                role = "parameter" if isinstance(descriptor, aot.ParamAOTInput) else "buffer"
                target = descriptor.target
                return Port(role, _WRAPPERS.sub("", target), self._state.get(target))
            case aot.PlainAOTInput():
                return Port("input", *_leaf(self._inputs, "input", descriptor.idx))
            case aot.TangentAOTInput():
                return Port("tangent", f"{self.port(descriptor.output).name}.grad")
            case aot.PlainAOTOutput():
                return Port("output", *_leaf(self._outputs, "output", descriptor.idx))
            case aot.GradAOTOutput():
                return self.port(descriptor.grad_of)._replace(role="gradient")
            case aot.InputMutationAOTOutput():
                return Port("output", f"{self.port(descriptor.mutated_input).name}.updated")
        return Port(
            "input" if isinstance(descriptor, aot.AOTInput) else "output", descriptor.expr()
        )


def _named_leaves(name: str, value: Any) -> list[tuple[str, Any]]:
    leaves = pytree.tree_leaves_with_path(value)
    return [(name + pytree.keystr(path), leaf) for path, leaf in leaves]


def _leaf(leaves: list[tuple[str, Any]], stem: str, index: int) -> tuple[str, Any]:
    if index < len(leaves):
        return leaves[index]
    return (f"{stem}[{index}]" if index else stem), None
