"""Keeps activation checkpointing in a graph that Dynamo has not captured."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

from torch import fx
from torch.utils import checkpoint

from shardlens.patching.patches import Function, Patches


@contextlib.contextmanager
def tagging_checkpoints() -> Iterator[None]:
    """Tags checkpointed nodes for the partitioner, as Dynamo does.

    AOT turns off the saved-tensor hooks by which `checkpoint` works, and would save everything.
    """
    numbers = itertools.count(1)
    regions: list[int] = []

    def enter(original: Function, hook: Any) -> Any:
        regions.append(next(numbers))
        return original(hook)

    def leave(original: Function, hook: Any, /, *error: Any) -> Any:
        regions.pop()
        return original(hook, *error)

    def create_node(original: Function, /, *args: Any, **kwargs: Any) -> fx.Node:
        node = original(*args, **kwargs)
        if regions and node.op == "call_function":
            node.meta.setdefault("recompute", checkpoint.CheckpointPolicy.PREFER_RECOMPUTE)
            node.meta["ac_graph_id"] = regions[0]
        return node

    with Patches() as patches:
        patches.wrap("torch.utils.checkpoint:_checkpoint_hook.__enter__", enter)
        patches.wrap("torch.utils.checkpoint:_checkpoint_hook.__exit__", leave)
        patches.wrap("torch.fx.experimental.proxy_tensor:PythonKeyTracer.create_node", create_node)
        yield
