"""Tells what pipeline schedules and ring attention do from the model's own work."""

from __future__ import annotations

import functools
from typing import Any

from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder

_STAGE = "torch.distributed.pipelining.stage:_PipelineStageBase"
_SCHEDULES = "torch.distributed.pipelining.schedules"
_GRADIENT_REDUCTIONS = (
    "perform_reduce_grad",
    "start_gradient_reduction",
    "wait_for_gradient_reduction",
)
_RING_ATTENTION = "torch.distributed.tensor.experimental._context_parallel._attention"


def follow_pipelines(patches: Patches, recorder: Recorder) -> None:
    """A schedule mixes the phases, even within one batch of sends and receives."""
    contexts = recorder.contexts
    phases: dict[int, str] = {}

    def prepare(phase: str, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        transfers = original(*args, **kwargs)
        phases.update({id(transfer.tensor): phase for transfer in transfers})
        return transfers

    def transfer(original: Function, group: Any, tensors: Any, /, *args: Any) -> Any:
        with contexts.scope(forced=phases.pop(id(tensors[0]), contexts.forced)):
            return original(group, tensors, *args)

    @functools.cache
    def region_of(index: int, parent: int) -> int:
        record = {"name": f"stage={index}", "kind": "annotate", "parent": parent}
        return recorder.writer.define("region", record)

    def forward(original: Function, stage: Any, /, *args: Any, **kwargs: Any) -> Any:
        with contexts.scope(region=region_of(stage.stage_index, contexts.region)):
            return original(stage, *args, **kwargs)

    @functools.cache
    def adapt() -> None:
        for short, phase in (("fwd", "forward"), ("bwd", "backward")):
            for name in (f"get_{short}_send_ops", f"get_{short}_recv_ops"):
                patches.wrap(f"{_STAGE}.{name}", functools.partial(prepare, phase))
        patches.wrap(f"{_STAGE}.forward_one_chunk", forward)
        patches.wrap("torch.distributed:ProcessGroup.send", transfer)
        patches.wrap("torch.distributed:ProcessGroup.recv", transfer)
        for name in _GRADIENT_REDUCTIONS:
            patches.enclose(f"{_STAGE}.{name}", lambda: contexts.phase("backward"))
        # Stages run once to learn their shapes.
        setup = functools.partial(contexts.phase, "setup")
        patches.enclose(f"{_SCHEDULES}:PipelineScheduleSingle._initialize_stage", setup)
        patches.enclose(f"{_SCHEDULES}:PipelineScheduleMulti._initialize_stages", setup)

    def create_stage(original: Function, /, *args: Any, **kwargs: Any) -> None:
        """Not earlier: torchtitan edits the source of these methods, and refuses wrapped ones."""
        adapt()
        original(*args, **kwargs)

    patches.wrap(f"{_STAGE}.__init__", create_stage)


def follow_ring_attention(patches: Patches, recorder: Recorder) -> None:
    """Its collectives lie inside a DTensor op, but the script has asked for them."""

    def attend(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        outer = recorder.log.enclosing
        if outer is None or not recorder.is_live():
            return original(*args, **kwargs)
        with recorder.contexts.scope(agent="context_parallel"):
            recorder.log.enclosing = (recorder.contexts.current(), outer[1])
        try:
            return original(*args, **kwargs)
        finally:
            recorder.log.enclosing = outer

    patches.wrap(f"{_RING_ATTENTION}:_templated_ring_attention", attend)
    patches.wrap(f"{_RING_ATTENTION}:_templated_ring_attention_backward", attend)
