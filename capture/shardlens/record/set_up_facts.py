"""Facts about how the script sets torch up: parallel plans and pytree registrations."""

from __future__ import annotations

import sys
from fnmatch import fnmatch
from typing import Any

from torch import nn
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils import _pytree

from shardlens.patching.callers import called_by_torch
from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder


def follow_plans(patches: Patches, recorder: Recorder) -> None:
    def parallelize(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(("module", "mesh", "parallelize_plan"), args, strict=False), **kwargs)
        plan, module = arguments.get("parallelize_plan"), arguments.get("module")
        if isinstance(plan, dict) and isinstance(module, nn.Module) and not called_by_torch():
            frame = recorder.stacks.current(sys._getframe())
            for key, style in plan.items():
                matches = _count_matches(module, str(key))
                paths = [] if matches else [path for path, _ in module.named_modules() if path]
                fields = {"key": str(key), "style": type(style).__name__, "modules": paths}
                recorder.writer.fact("plan_key", frame=frame, matches=matches, **fields)
        return original(*args, **kwargs)

    patches.wrap(
        "torch.distributed.tensor.parallel:parallelize_module", parallelize, everywhere=True
    )


def _count_matches(module: nn.Module, key: str) -> int:
    level = [module]
    for token in key.split(".") if key else ():
        level = [c for m in level for name, c in m.named_children() if fnmatch(name, token)]
    return len(level)


class PytreeRegistrations:
    """Left registered, `DTensorSpec` changes how Dynamo treats every later DTensor."""

    def __init__(self, patches: Patches, recorder: Recorder) -> None:
        self._recorder = recorder
        self._frame: int | None = None
        patches.wrap("torch.utils._pytree:_private_register_pytree_node", self._register)

    def report(self) -> None:
        if self._frame is not None and DTensorSpec in _pytree.SUPPORTED_NODES:
            self._recorder.writer.fact("pytree_leak", frame=self._frame, **{"class": "DTensorSpec"})

    def _register(self, original: Function, kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if kind is DTensorSpec:
            self._frame = self._recorder.stacks.current(sys._getframe())
        return original(kind, *args, **kwargs)
