"""What the simulation needs to know about an operator, read once from its schema."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from shardlens.tensors.custom_ops import communicating_body

PLAIN_TENSORS = {torch.Tensor, torch.nn.Parameter}

_FACTORY_PREFIXES = ("aten.new_", "aten.fill_.Scalar", "aten.zero_.")
_DRAWS_IN_PLACE = ("normal_", "uniform_", "random_", "exponential_", "_like")
_READS = {"aten._local_scalar_dense.default", "aten.equal.default", "aten.allclose.default"}
# Views that their schemas do not declare.
_VIEWS = {"aten._unsafe_view.default", "_c10d_functional._wrap_tensor_autograd.default"}


class Collective(NamedTuple):
    """Parameters by name. A functional collective `receives` nothing: it returns its result."""

    kind: str
    sends: str = ""
    receives: str = ""
    peer: str = ""  # A rank within the group.


class Operator:
    """`kind` is a call's kind in the trace."""

    def __init__(self, function: Any, collective: Collective | None) -> None:
        self.function = function
        self.name = str(function)
        schema = function._schema
        self.names = [argument.name for argument in schema.arguments]
        self.collective = collective
        self.written = {
            a.name for a in schema.arguments if a.alias_info is not None and a.alias_info.is_write
        }
        if self.collective and self.collective.receives:
            self.written = {self.collective.receives}
        if schema.name == "fsdp::all_gather_copy_in":
            self.written = {"all_gather_output"}
        # Autograd normally takes these apart, but inference mode skips it.
        self.is_composite = _has_kernel(function, "CompositeImplicitAutograd")
        self.is_composite &= not _has_kernel(function, "CPU")
        self.is_custom = not schema.name.startswith("aten::")
        self.run = function if self.is_custom else function._op
        """Spares a Python frame."""
        self.body = communicating_body(schema.name)
        self.changes_shape = torch.Tag.inplace_view in function.tags
        self.has_sizes_from_values = torch.Tag.dynamic_output_shape in function.tags
        self.is_pointwise = torch.Tag.pointwise in function.tags
        self.is_constant = schema.name == "aten::lift_fresh"
        self.is_empty = "empty" in schema.name and schema.name.startswith("aten::")
        takes_tensors = any("Tensor" in str(argument.type) for argument in schema.arguments)
        self.takes_sizes = not takes_tensors or "SymInt" in str(schema)
        self.returns_tensors = ["Tensor" in str(result.type) for result in schema.returns]
        self.kind = self._kind(takes_tensors)
        self.creates = self.kind in ("factory", "random")
        # Some random ops, such as dropout, do depend on their operands' numbers.
        self.ignores_operands = self.kind == "factory" or schema.name.endswith(_DRAWS_IN_PLACE)
        # Profiler marks, questions about metadata and the like.
        self.is_silent = self.kind == "compute" and not self.written
        self.is_silent &= not any(self.returns_tensors)
        self.is_silent |= schema.name.startswith("profiler::")
        self.is_pure_view = self.kind == "view" and not (self.changes_shape or self.written)
        self.is_repeatable = self.kind in ("compute", "view", "factory") and not (
            self.is_custom or self.is_composite or self.changes_shape or self.written - {"self"}
        )
        """Equal calls do the same, and change no operand but for the first one's numbers."""

    def _kind(self, takes_tensors: bool) -> str:
        function, name = self.function, self.name
        if self.collective:
            return "collective"
        if name == "_c10d_functional.wait_tensor.default":
            return "wait"
        if name in _READS:
            return "read"
        if function.is_view or self.changes_shape or name in _VIEWS:
            return "view"
        if torch.Tag.nondeterministic_seeded in function.tags and "attention" not in name:
            return "random"
        creates = any(self.returns_tensors)
        if (
            (creates and not takes_tensors)
            or name.startswith(_FACTORY_PREFIXES)
            or "_like." in name
        ):
            return "factory"
        return "compute"

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        return dict(zip(self.names, args, strict=False), **kwargs)


def _has_kernel(function: Any, key: str) -> bool:
    name = function.name()
    known = torch._C._dispatch_has_kernel(name)
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors of an argument or a result, in order."""
    if type(value) is torch.Tensor or isinstance(value, torch.Tensor):
        return [value]
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return []


def map_tensors(change: Callable[[torch.Tensor], Any], value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, list):
        return [map_tensors(change, item) for item in value]
    if isinstance(value, tuple):
        return tuple(map_tensors(change, item) for item in value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    return value
