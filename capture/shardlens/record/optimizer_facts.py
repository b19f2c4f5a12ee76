"""Tells of gradients that no optimizer takes, and of an optimizer that steps without any."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from shardlens.patching import events
from shardlens.patching.patches import Patches
from shardlens.record.recorder import Recorder
from shardlens.record.stacks import NONE
from shardlens.record.training import Training


def follow_optimizers(patches: Patches, recorder: Recorder, training: Training) -> None:
    described: weakref.WeakSet[Any] = weakref.WeakSet()

    def after_step(optimizer: Any, *_: Any) -> None:
        creation = training.optimizers.get(optimizer)
        if not creation or optimizer in described or recorder.contexts.backward_frame is not None:
            return
        described.add(optimizer)
        held = {id(tensor) for each in training.optimizers for tensor in _parameters_of(each)}
        members = recorder.modules.parameters()
        unheld = [each for each in members if id(each[2]) not in held and has_gradient(each[2])]
        own = list(_parameters_of(optimizer))
        is_idle = not any(map(has_gradient, own))
        if is_idle and not unheld:
            frame = recorder.stacks.current(sys._getframe())
            for tensor in own:
                recorder.writer.fact("idle_step", frame=frame, value=recorder.values.of(tensor).id)
        if not unheld:
            return
        owners = {id(tensor): module for module, _, tensor in members}
        stale = {t.shape for t in own if id(t) not in owners and not has_gradient(t)}
        common = {
            "frame": creation.frame,
            "created": creation.ops,
            "idle": is_idle,
            "sibling": next((owners[id(t)] for t in own if id(t) in owners), NONE),
        }
        for module, name, tensor in unheld:
            fields = {"module": module, "name": name, "replaces": tensor.shape in stale}
            value = recorder.values.of(tensor).id
            recorder.writer.fact("unheld_parameter", value=value, **fields, **common)

    events.on_optimizer_step(patches, after=after_step)


def has_gradient(tensor: torch.Tensor) -> bool:
    return tensor.is_leaf and tensor.grad is not None


def _parameters_of(optimizer: Any) -> Iterator[torch.Tensor]:
    for group in optimizer.param_groups:
        yield from group["params"]
