"""Follows parameters that two modules share, and tells where they no longer do."""

from __future__ import annotations

import sys
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardlens.patching import events
from shardlens.patching.callers import TORCH_FOLDER, WORKER_FOLDER, calling_frame
from shardlens.patching.patches import Function, Patches
from shardlens.record.optimizer_facts import has_gradient
from shardlens.record.recorder import Recorder
from shardlens.record.stacks import NONE


class Slot(NamedTuple):
    module: weakref.ref[nn.Module]
    name: str
    owner: type[nn.Module]

    @staticmethod
    def of(module: nn.Module, name: str) -> Slot:
        return Slot(weakref.ref(module), name, type(module))

    def parameter(self) -> torch.Tensor | None:
        module = self.module()
        return None if module is None else module._parameters.get(self.name)

    def is_in(self, module: nn.Module, name: str) -> bool:
        return self.module() is module and self.name == name


@dataclass
class Tie:
    first: Slot
    second: Slot
    frame: int
    parted: int = NONE
    """The frame of the call that gave one of them another tensor."""
    undone: tuple[bool, int] | None = None
    """One was given another on purpose: whether the first, and by which expression."""

    def joins(self, one: Slot, other: Slot) -> bool:
        return (self.first, self.second) in ((one, other), (other, one))


class Ties:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._slots: dict[int, Slot] = {}
        """Where each parameter was registered first, by its address."""
        self._ties: list[Tie] = []

    def install(self, patches: Patches) -> None:
        patches.on_undo(register_module_parameter_registration_hook(self._register).remove)
        patches.wrap("torch.nn:Module.to_empty", self._to_empty)
        patches.wrap("torch.nn:Module.__setstate__", self._set_state)
        events.on_optimizer_step(patches, after=self._report)

    def _register(self, module: nn.Module, name: str, parameter: torch.Tensor) -> None:
        if torch.compiler.is_dynamo_compiling():
            return
        assigner = _assigning_file()
        by_torch, old = assigner.startswith(TORCH_FOLDER), module._parameters.get(name)
        # The user's own code gives a model on the meta device its memory, and means no more.
        gives_memory = old is not None and old.is_meta and not parameter.is_meta
        fills_in = gives_memory and self._recorder.simulation.code.path_of(assigner)
        for tie in [
            t for t in self._ties if any(s.is_in(module, name) for s in (t.first, t.second))
        ]:
            if not by_torch and not fills_in:
                self._undo(tie, is_first=tie.first.is_in(module, name))
            elif tie.parted == NONE:
                tie.parted = self._frame()
        slot, first = Slot.of(module, name), self._slots.get(id(parameter))
        if first is None or first.parameter() is not parameter:
            self._slots[id(parameter)] = slot
        elif not by_torch and not first.is_in(module, name):
            self._ties = [tie for tie in self._ties if not tie.joins(first, slot)]
            self._ties.append(Tie(first, slot, self._frame()))

    def _undo(self, tie: Tie, is_first: bool) -> None:
        """An expression that replaces both ends goes through all parameters, unaware of ties."""
        tie.parted = self._frame()
        place = self._recorder.stacks.range_of(tie.parted)
        if tie.undone is None:
            tie.undone = (is_first, place)
        elif tie.undone == (not is_first, place) and place != NONE:
            tie.undone = None
        else:
            self._ties.remove(tie)

    def _set_state(self, original: Function, module: nn.Module, state: Any) -> None:
        """`deepcopy` keeps a tie, but assigns nothing."""
        original(module, state)
        for name, parameter in vars(module).get("_parameters", {}).items() if self._ties else ():
            slot, first = Slot.of(module, name), self._slots.get(id(parameter))
            if first is None or first.parameter() is not parameter:
                self._slots[id(parameter)] = slot
            elif parameter is not None:
                ends = {first[1:], slot[1:]}
                alike = (
                    t.frame
                    for t in self._ties
                    if not t.undone and {t.first[1:], t.second[1:]} == ends
                )
                self._ties.append(Tie(first, slot, next(alike, self._frame())))

    def _to_empty(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        for tie in self._ties:
            if tie.parted == NONE and tie.first.parameter() is not tie.second.parameter():
                tie.parted = self._frame()
        for member in result.modules():
            for name, parameter in member._parameters.items():
                self._slots[id(parameter)] = Slot.of(member, name)
        return result

    def _report(self, *_: Any) -> None:
        recorder = self._recorder
        if not self._ties or recorder.contexts.backward_frame is not None:
            return
        members = recorder.modules.parameters()
        names = {(module, name.rpartition(".")[2]): name for module, name, _ in members}

        def trained(slot: Slot) -> tuple[str, int] | None:
            module, tensor = slot.module(), slot.parameter()
            if module is None or tensor is None:
                return None
            # Under FSDP1, a rank that holds nothing of a parameter has no gradient for it.
            is_elsewhere = tensor.requires_grad and tensor.shape == (0,)
            if not has_gradient(tensor) and not is_elsewhere:
                return None
            name = names.get((recorder.modules.known_id(module), slot.name))
            return None if name is None else (name, recorder.values.of(tensor).id)

        for tie in (each for each in self._ties if not each.undone):
            sides = {"first": trained(tie.first), "second": trained(tie.second)}
            fields: dict[str, Any] = {"frame": tie.frame, "parted": tie.parted}
            for side, found in sides.items():
                if found:
                    fields[f"{side}_name"], fields[side] = found
            if any(sides.values()):
                recorder.writer.fact("tie", **fields)

    def _frame(self) -> int:
        return self._recorder.stacks.current(sys._getframe())


def _assigning_file() -> str:
    """Anybody but torch who assigns a parameter means to."""
    frame = calling_frame()
    while frame.f_back and (
        frame.f_code.co_name in ("register_parameter", "__setattr__")
        or frame.f_code.co_filename.startswith(WORKER_FOLDER)
    ):
        frame = frame.f_back
    return frame.f_code.co_filename
