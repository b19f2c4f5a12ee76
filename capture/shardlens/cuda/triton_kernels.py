"""Skips the launch of a Triton kernel, and reads from its source what it would have written."""

from __future__ import annotations

import ast
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch

from shardlens.cuda.missing_triton import substitute_triton
from shardlens.patching.callers import TORCH_FOLDER, calling_file
from shardlens.patching.imports import after_import
from shardlens.patching.patches import Function, Patches

Launch = Callable[[str, list[torch.Tensor], list[int]], None]
"""Gets a kernel's name, its tensors, and the positions of those that it writes."""

_DYNAMO = os.path.join(TORCH_FOLDER, "_dynamo", "variables", "builder.py")


def skip_triton_kernels(patches: Patches, launch: Launch) -> None:
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("warmup"):
            return
        arguments = dict(zip(kernel.arg_names, args, strict=False), **kwargs)
        # Descriptors and reinterpreted pointers keep their tensor as `base`.
        bases = {name: getattr(value, "base", value) for name, value in arguments.items()}
        tensors = {name: base for name, base in bases.items() if isinstance(base, torch.Tensor)}
        written = written_parameters(kernel.src)
        positions = [index for index, name in enumerate(tensors) if name in written]
        launch(f"triton.{kernel.fn.__name__}", list(tensors.values()), positions)

    def run_untuned(original: Function, tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        tuner.configs = tuner.configs[:1]
        return original(tuner, *args, **kwargs)

    def adapt(_: ModuleType) -> None:
        patches.wrap("triton:runtime.JITFunction.run", lambda _, *a, **k: run(*a, **k))
        patches.wrap("triton:runtime.Autotuner.run", run_untuned)
        for name in ("has_triton", "has_triton_tensor_descriptor_host_tma"):
            patches.wrap(f"torch.utils._triton:{name}", _reassure_dynamo)

    if importlib.util.find_spec("triton"):
        after_import("triton", adapt)
    else:
        substitute_triton(patches, run)


def _reassure_dynamo(original: Function, /, *args: Any, **kwargs: Any) -> bool:
    """Without a GPU, Dynamo would take a kernel for any other object, and break on its launch."""
    return calling_file().startswith(_DYNAMO) or original(*args, **kwargs)


@functools.cache
def written_parameters(source: str) -> set[str]:
    """The names from which an address flows into a store, or into another kernel's hands."""
    nodes = list(ast.walk(ast.parse(source)))
    written: set[str] = set()
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if isinstance(call.func, ast.Name):
            written.update(name for argument in call.args for name in _addresses(argument))
        elif isinstance(call.func, ast.Attribute) and call.func.attr.startswith(_STORES):
            keywords = [keyword.value for keyword in call.keywords if keyword.arg == "pointer"]
            for target in (call.func.value, *call.args[:1], *keywords):
                written.update(_addresses(target))
    flows = [
        (set(_addresses(target)), set(_addresses(node.value)))
        for node in nodes
        if isinstance(node, ast.Assign | ast.AugAssign | ast.AnnAssign) and node.value
        for target in (node.targets if isinstance(node, ast.Assign) else [node.target])
    ]
    while found := {n for to, names in flows if to & written for n in names} - written:
        written |= found
    return written


_STORES = ("store", "atomic_", "scatter")


def _addresses(node: ast.AST) -> Iterator[str]:
    """The names in an expression, but for those that it only loads from."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "load"):
        for child in ast.iter_child_nodes(node):
            yield from _addresses(child)
