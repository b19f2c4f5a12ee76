"""How pipeline stages agree on the shapes that they exchange.

In torch 2.10 each stage sends its outputs' shapes on, which needs no help. Later, stages first
vote on whether to do so, refuse to under a fake group, and send their gradients' shapes back.
"""

from __future__ import annotations

import dataclasses
from types import ModuleType
from typing import Any

import torch.distributed as dist

from shardlens.patching.limit import SimulationLimit
from shardlens.patching.patches import Function, Patches


def agree_without_peers(patches: Patches, package: ModuleType, has_peers: bool) -> None:
    """With `has_peers` collectives are answered, and only the group's name is in the way."""
    utilities, stage_class = package._utils, package.PipelineStage
    if not hasattr(utilities, "InferenceMode"):
        return
    modes = utilities.InferenceMode

    def vote(original: Function, schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
        with Patches() as disguise:
            disguise.set(dist, "get_backend", lambda *_: "nccl")
            return original(schedule, *args, **kwargs)

    def assume(
        original: Function,
        schedule: Any,
        /,
        stages: list[Any],
        has_backward: bool,
        *a: Any,
        **k: Any,
    ) -> None:
        with Patches() as static:
            static.set(modes, "needs_dynamic", staticmethod(lambda *_: False))
            original(schedule, stages, has_backward, *a, **k)
        inferring = [stage for stage in stages if isinstance(stage, stage_class)]
        dynamic = any(modes.needs_dynamic(stage._user_meta, has_backward) for stage in inferring)
        for stage in inferring:
            stage._inference_mode = modes.DYNAMIC if dynamic else modes.STATIC

    def send(original: Function, stage: Any, meta: Any, receiver: int) -> None:
        """Only the messages that go forward are recorded, as only those are received."""
        if receiver < stage.stage_index:
            return
        known = stage.is_first or stage.group_rank == 0 or stage._is_same_rank(receiver - 2)
        if not known and _shapes(meta.forward_metas) != _shapes(stage._stage_meta.inputs):
            raise SimulationLimit(
                f"pipeline stage {stage.stage_index} hands on tensors of other shapes than it "
                "gets, and a simulated stage learns only those of the first",
                "give each `PipelineStage` its `input_args` and `output_args`",
            )
        original(stage, meta, receiver)

    def receive(original: Function, stage: Any, sender: int) -> Any:
        if sender < stage.stage_index:
            return original(stage, sender)
        gradients = tuple(
            dataclasses.replace(meta, requires_grad=False) if meta.requires_grad else None
            for meta in stage._stage_meta.outputs
        )
        return utilities._StageBackwardMeta(backward_metas=gradients)

    base = package.schedules._PipelineSchedule
    name = (
        "_warmup_p2p" if hasattr(base, "_warmup_p2p") else "_initialize_pipeline_distributed_state"
    )
    patches.wrap(base, name, vote if has_peers else assume)
    if not has_peers:
        patches.wrap(stage_class, "_send_meta", send)
        patches.wrap(stage_class, "_recv_meta", receive)


def gradient_reductions(stage_class: type) -> list[str]:
    """The methods in which a stage reduces its gradients. Later releases can do so in two parts."""
    parts = ["start_gradient_reduction", "wait_for_gradient_reduction"]
    return ["perform_reduce_grad", *(name for name in parts if hasattr(stage_class, name))]


def _shapes(metas: Any) -> list[tuple[Any, ...]]:
    return [(meta.shape, meta.dtype) for meta in metas]
