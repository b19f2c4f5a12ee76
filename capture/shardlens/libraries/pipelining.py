"""Lets a stage of `torch.distributed.pipelining` run without its neighbours.

A stage learns the shapes of its inputs from the one before it. Rank 0's are known, and every
later stage is taken to hand on tensors of the same shapes.
"""

from __future__ import annotations

import functools
import sys
from types import ModuleType
from typing import Any

from shardlens.cuda.devices import Devices
from shardlens.libraries.pipelining_versions import agree_without_peers
from shardlens.patching.imports import Adapter
from shardlens.patching.patches import Function, Patches
from shardlens.patching.undeclared import Imports
from shardlens.script.steps import Steps

_PACKAGE = "torch.distributed.pipelining"


def install_pipelines(
    patches: Patches, imports: Imports, devices: Devices, steps: Steps, has_peers: bool
) -> None:
    def create_stage(original: Function, stage: Any, /, *args: Any, **kwargs: Any) -> None:
        original(stage, *args, **kwargs)
        stage.device = devices.map_index(stage.device)

    def step(original: Function, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The microbatches are one backward pass, whichever way the schedule splits it."""
        if not schedule._has_backward:
            return original(schedule, *args, **kwargs)
        with steps.one_backward_pass(_call_stack()):
            return original(schedule, *args, **kwargs)

    def adapt(package: ModuleType) -> None:
        with patches.feature("pipeline parallelism"):
            patches.wrap(package.schedules.PipelineScheduleSingle, "step", step)
            patches.wrap(package.schedules.PipelineScheduleMulti, "step", step)
            agree_without_peers(patches, package, has_peers)

    def place_stages(package: ModuleType) -> None:
        with patches.feature("pipeline parallelism"):
            patches.wrap(package.stage._PipelineStageBase, "__init__", create_stage)

    imports.after(_PACKAGE, place_stages)
    before_first_stage(patches, imports, adapt)


def before_first_stage(patches: Patches, imports: Imports, adapt: Adapter) -> None:
    """Adapts the package late: torchtitan edits its methods' source, and refuses wrapped ones."""

    def watch(package: ModuleType) -> None:
        adapt_once = functools.cache(adapt)

        def create_stage(original: Function, /, *args: Any, **kwargs: Any) -> None:
            adapt_once(package)
            original(*args, **kwargs)

        with patches.feature("pipeline parallelism"):
            patches.wrap(package.stage._PipelineStageBase, "__init__", create_stage)

    imports.after(_PACKAGE, watch)


def _call_stack() -> tuple[Any, ...]:
    places = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        places.append((frame.f_code.co_filename, frame.f_lineno))
    return tuple(places)
