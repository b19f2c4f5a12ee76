"""Fake inputs whose sizes are symbolic only where the script marked them dynamic."""

from __future__ import annotations

from typing import Any

import torch
from torch._dynamo.source import AttrSource, LocalSource
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DTensor
from torch.fx.experimental import symbolic_shapes
from torch.utils import _pytree as pytree

from shardlens.jobs.export.subject import Subject
from shardlens.patching import resolution

_DYNAMIC_MARKS = {
    "mark_dynamic": "_dynamo_dynamic_indices",
    "maybe_mark_dynamic": "_dynamo_weak_dynamic_indices",
}


def fake_inputs(subject: Subject) -> tuple[FakeTensorMode, tuple[Any, ...], dict[str, Any]]:
    """The mode, `args` and `kwargs`. Other real tensors that the model uses become constants."""
    mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=symbolic_shapes.ShapeEnv())
    leaves, layout = pytree.tree_flatten((subject.args, subject.kwargs))
    for index, leaf in enumerate(leaves):
        if isinstance(leaf, AsyncCollectiveTensor):
            leaf = leaf.elem.detach().requires_grad_(leaf.requires_grad)
        if isinstance(leaf, torch.Tensor):
            source = LocalSource(f"input{index}")
            context = _context(leaf, _dynamic_dims(leaf), source)
            # An input is an input, whatever the script made it from.
            plain = leaf.detach().requires_grad_(leaf.requires_grad)
            plain = plain.clone() if plain._is_view() else plain
            leaves[index] = mode.from_tensor(plain, source=source, symbolic_context=context)
    args, kwargs = pytree.tree_unflatten(leaves, layout)
    return mode, args, kwargs


def dynamic_shapes_of(subject: Subject) -> Any:
    """The same marks in the form that `torch.export` takes, or None if there are none."""
    shapes = torch.export.ShapesCollection()
    for leaf in pytree.tree_leaves((subject.args, subject.kwargs)):
        if dims := _dynamic_dims(leaf):
            shapes[leaf] = dict.fromkeys(dims, torch.export.Dim.AUTO)
    return shapes if len(shapes) else None


def _dynamic_dims(tensor: Any) -> set[int]:
    marks = [
        mark
        for function, mark in _DYNAMIC_MARKS.items()
        if resolution.exists(f"torch._dynamo.decorators:{function}/{mark}")
    ]
    return {dim for mark in marks for dim in getattr(tensor, mark, ())}


def _context(tensor: torch.Tensor, dims: set[int], source: Any) -> Any:
    kinds = symbolic_shapes.DimDynamic
    sizes = [kinds.DYNAMIC if dim in dims else kinds.STATIC for dim in range(tensor.ndim)]
    if not isinstance(tensor, DTensor):
        return symbolic_shapes.StatefulSymbolicContext(dynamic_sizes=sizes, tensor_source=source)
    inner = _context(tensor._local_tensor, dims, AttrSource(source, "_local_tensor"))
    return symbolic_shapes.SubclassSymbolicContext(
        dynamic_sizes=sizes, tensor_source=source, inner_contexts={"_local_tensor": inner}
    )
