"""Registers types with pytree for the length of one call, and never longer."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.nn.attention.flex_attention import BlockMask
from torch.utils import _pytree as pytree


@contextlib.contextmanager
def spec_as_constant() -> Iterator[None]:
    """Strict export needs this. Left in place, it changes how Dynamo treats every later DTensor."""
    if DTensorSpec in pytree.SUPPORTED_NODES:
        yield
        return
    pytree.register_constant(DTensorSpec)
    try:
        yield
    finally:
        _deregister(DTensorSpec)


@contextlib.contextmanager
def containers_of(value: Any) -> Iterator[None]:
    """Lets pytree see the tensors in the dataclasses and block masks within `value`."""
    registered = []
    try:
        while kinds := {type(leaf) for leaf in pytree.tree_leaves(value) if _is_container(leaf)}:
            for kind in kinds:
                _register(kind)
                registered.append(kind)
        yield
    finally:
        for kind in registered:
            _deregister(kind)


def tensors_within(value: Any) -> list[torch.Tensor]:
    with containers_of(value):
        return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _is_container(value: Any) -> bool:
    if dataclasses.is_dataclass(value) and not isinstance(value, type | torch.nn.Module):
        members = pytree.tree_leaves(list(_fields(value).values()))
        return any(isinstance(member, torch.Tensor) or _is_container(member) for member in members)
    return isinstance(value, BlockMask)


def _fields(value: Any) -> dict[str, Any]:
    return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}


def _register(kind: Any) -> None:
    name = f"{kind.__module__}.{kind.__qualname__}"
    if issubclass(kind, BlockMask):
        # The public function registers with optree too, which 2.10 cannot undo.
        pytree._private_register_pytree_node(
            kind,
            kind._flatten,
            kind._unflatten,
            flatten_with_keys_fn=kind._flatten_with_keys,
            serialized_type_name=name,
        )
    else:
        pytree.register_dataclass(kind, serialized_type_name=name)


def _deregister(kind: type) -> None:
    pytree._deregister_pytree_node(kind)
