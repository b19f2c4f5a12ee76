"""`torch.distributed.pipelining`: puts stages on their device, and counts a schedule's step."""

from __future__ import annotations

import functools
import sys
from typing import Any

from shardlens.cuda.devices import Devices
from shardlens.patching.patches import Function, Patches
from shardlens.script.steps import Steps


def install_pipelining(patches: Patches, devices: Devices, steps: Steps) -> None:
    def create_stage(original: Function, stage: Any, /, *args: Any, **kwargs: Any) -> None:
        count_steps()
        original(stage, *args, **kwargs)
        stage.device = devices.map_index(stage.device)

    def step(original: Function, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The microbatches are one backward pass, whichever way the schedule splits it."""
        if not schedule._has_backward:
            return original(schedule, *args, **kwargs)
        with steps.one_backward_pass(_call_stack()):
            return original(schedule, *args, **kwargs)

    @functools.cache
    def count_steps() -> None:
        """Late: torchtitan edits these methods' source, and refuses wrapped ones."""
        for kind in ("Single", "Multi"):
            patches.wrap(
                f"torch.distributed.pipelining.schedules:PipelineSchedule{kind}.step", step
            )

    patches.wrap("torch.distributed.pipelining.stage:_PipelineStageBase.__init__", create_stage)


def _call_stack() -> tuple[Any, ...]:
    places = []
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        places.append((frame.f_code.co_filename, frame.f_lineno))
    return tuple(places)
