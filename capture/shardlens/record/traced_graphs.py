"""A script may trace its step and run the FX graph. Its ops go back to the lines that made them."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from types import FrameType
from typing import Any

from torch import fx
from torch.compiler import is_dynamo_compiling

from shardlens.patching import resolution
from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder
from shardlens.record.stacks import NONE
from shardlens.tensors.operators import tensors_in

_STACK_LINE = re.compile(r'File "(.*)", line (\d+), in (\S+)')
_ASSIGNED = re.compile(r"\s*(\w*)")


def follow_traced_graphs(patches: Patches, recorder: Recorder) -> None:
    contexts = recorder.contexts

    def call(original: Function, wrapper: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not recorder.is_live() or contexts.backward_frame:
            return original(wrapper, module, *args, **kwargs)
        graph = _RunningGraph(module, recorder)
        with contexts.scope(traced=graph.locate):
            result = original(wrapper, module, *args, **kwargs)
        if graph.has_differentiated:
            recorder.writer.fact("traces_itself")
            # Such a graph returns its loss before the gradients.
            for first in tensors_in(result)[:1]:
                if first.ndim == 0 and first.is_floating_point():
                    recorder.modules.role(first, "loss", "loss")
            recorder.writer.mark("backward")
            contexts.end_backward()
        return result

    patches.wrap("torch.fx.graph_module:_WrappedCall.__call__", call)


def await_traced_step(patches: Patches, recorder: Recorder, on_step: Callable[[], None]) -> None:
    """Calls `on_step` when the script is about to run a graph that has a backward pass."""

    def call(original: Function, wrapper: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_live = not is_dynamo_compiling() and recorder.is_live()
        if is_live and any(node.meta.get("autograd_backward") for node in module.graph.nodes):
            recorder.writer.fact("traces_itself")
            on_step()
        return original(wrapper, module, *args, **kwargs)

    patches.wrap("torch.fx.graph_module:_WrappedCall.__call__", call)


class _RunningGraph:
    def __init__(self, module: fx.GraphModule, recorder: Recorder) -> None:
        resolution.exists("torch.fx.proxy:TracerBase.create_node/autograd_backward")
        self.has_differentiated = False
        self._module = module
        self._recorder = recorder
        self._nodes = {node.name: node for node in module.graph.nodes}
        self._lines = module.code.split("\n")
        self._frame_of = functools.cache(self._define_frame)

    def locate(self, frame: FrameType | None) -> tuple[int, bool]:
        """The user's stack when the running node was traced, and whether it is of backward."""
        code = type(self._module).forward.__code__
        while frame and frame.f_code is not code:
            frame = frame.f_back
        line = self._lines[frame.f_lineno - 1] if frame else ""
        assigned = _ASSIGNED.match(line)
        node = self._nodes.get(assigned[1]) if assigned else None
        if node is None:
            return NONE, False
        is_backward = bool(node.meta.get("autograd_backward"))
        self.has_differentiated |= is_backward
        return self._frame_of(node.meta.get("stack_trace") or ""), is_backward

    def _define_frame(self, stack_trace: str) -> int:
        stacks, frame = self._recorder.stacks, NONE
        for file, line, function in _STACK_LINE.findall(stack_trace):
            if path := self._recorder.simulation.code.path_of(file):
                frame = stacks.frame(stacks.line(path, int(line)), function, frame)
        return frame
