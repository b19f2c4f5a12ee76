"""Follows each parameter through all the steps: its gradients, and what the updates make of it."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch

from shardlens.jobs.validate.errors import own_code
from shardlens.jobs.validate.recording.observer import Moment, Observer
from shardlens.jobs.validate.recording.shards import has_memory, holds_numbers, local_of
from shardlens.jobs.validate.recording.top_level import TopLevelModules
from shardlens.patching import events
from shardlens.patching.patches import Patches
from shardlens.record.optimizer_facts import has_gradient
from shardlens.record.recorder import Recorder


@dataclasses.dataclass
class Update:
    """`server/analysis/validation/recording.h` documents this and `Parameter`."""

    context: int
    settings: str
    gradient: Moment | None
    result: Moment


@dataclasses.dataclass
class Parameter:
    initial: Moment
    kind: str
    name: str = ""
    updates: list[Update] = dataclasses.field(default_factory=list)


class Parameters:
    def __init__(self, observer: Observer, recorder: Recorder, modules: TopLevelModules) -> None:
        self._observer = observer
        self._recorder = recorder
        self._modules = modules
        self._held: dict[int, tuple[torch.Tensor, Parameter]] = {}
        self._open: list[list[tuple[torch.Tensor, Update]]] = []
        """For each optimizer's step that has begun. ZeRO's encloses that of its own shard."""

    def install(self, patches: Patches) -> None:
        events.on_optimizer_step(patches, self._begin_step, self._end_step)

    def describe(self) -> list[dict[str, Any]]:
        """The server's `Recording::parameters`, once the script has ended."""
        others: list[Parameter] = []
        gradients = {} if self._held else self._modules.gradient_by_leaf
        for name, tensor in self._modules.named_leaves(with_gradient=False).items():
            is_loose = name.startswith("#")
            if id(tensor) in self._held:
                self._held[id(tensor)][1].name = "" if is_loose else name
            elif (seen := self._modules.first_seen.get(id(tensor))) and _is_there(tensor):
                if is_loose and self._held:
                    continue
                initial, context = seen
                found = Parameter(initial, "fixed", "" if is_loose else name)
                if tensor.requires_grad:
                    found.kind = "trainable"
                    result = self._observer.moment(tensor)
                    found.updates = [Update(context, "", gradients.get(id(tensor)), result)]
                others.append(found)
        return [
            dataclasses.asdict(each) for each in [*(p for _, p in self._held.values()), *others]
        ]

    def _begin_step(self, optimizer: Any, *_: Any) -> None:
        self._open.append([])
        if len(self._open) > 1 or not self._recorder.is_live():
            return
        with own_code:
            context = self._recorder.contexts.current()
            for group in optimizer.param_groups:
                for tensor in filter(_is_there, group["params"]):
                    now = self._observer.moment(tensor)
                    update = Update(context, _settings_of(group), self._gradient(tensor), now)
                    self._held.setdefault(id(tensor), (tensor, Parameter(now, "held")))
                    self._open[0].append((tensor, update))

    def _end_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        has_closure = any(map(callable, [*args[1:], *kwargs.values()]))
        with own_code:
            for tensor, update in self._open.pop():
                if has_closure:
                    update.gradient = self._gradient(tensor)
                update.result = self._observer.moment(tensor)
                self._held[id(tensor)][1].updates.append(update)

    def _gradient(self, tensor: torch.Tensor) -> Moment | None:
        gradient = tensor.grad if has_gradient(tensor) else None
        if gradient is None or not _is_there(gradient):
            return None
        return self._observer.witness(gradient, self._recorder.contexts.current())


def _is_there(tensor: torch.Tensor) -> bool:
    return holds_numbers(tensor) and has_memory(local_of(tensor))


def _settings_of(group: dict[str, Any]) -> str:
    return repr([(key, each) for key, each in group.items() if isinstance(each, float)])
