"""Answers the instrumented code's reports of what its expressions hold."""

from __future__ import annotations

import builtins
import sys
from collections import defaultdict
from collections.abc import Callable
from itertools import islice
from types import FrameType
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.compiler import is_dynamo_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from shardlens.patching.patches import Patches
from shardlens.record.recorder import Recorder
from shardlens.record.spmd_types import SpmdTypes
from shardlens.record.training import Training, watch_gradient
from shardlens.script import instrument
from shardlens.script.instrumenter import Sites
from shardlens.tensors.operators import PLAIN_TENSORS

# Enough for a helper that each of several hundred layers calls a few times.
MOST_PER_SITE = 2048
MOST_PER_CONTAINER = 16

_SUBJECTS = (torch.Tensor, torch.nn.Module, DeviceMesh)
# By identity, since a metaclass can make a type unhashable.
_PLAIN_KINDS = frozenset(map(id, (int, float, bool, str, bytes, tuple, list, dict, type(None))))


class Probes:
    def __init__(self, recorder: Recorder, training: Training, sites: Sites) -> None:
        self._recorder = recorder
        self._training = training
        self._sites = sites
        self._spmd_types = SpmdTypes(recorder.writer)
        self._ranges: dict[int, int] = {}
        self._counts: defaultdict[int, int] = defaultdict(int)
        self._last: dict[int, tuple[Any, ...]] = {}
        self._watched: set[tuple[int, int]] = set()

    def install(self, patches: Patches) -> None:
        # Data pipelines evaluate millions of expressions: what is no tensor must cost one look-up.
        handlers: dict[type, Callable[[int, Any, FrameType], None] | None] = {}

        def see(site: int, value: Any) -> Any:
            if is_dynamo_compiling():
                return value
            try:
                handler = handlers[type(value)]
            except KeyError:
                handler = handlers[type(value)] = self._handler(type(value))
            except TypeError:  # The type is unhashable.
                handler = self._handler(type(value))
            if handler:
                handler(site, value, sys._getframe(1))
            return value

        patches.set_own(builtins, instrument.SEE, see)

    def _handler(self, kind: type) -> Callable[[int, Any, FrameType], None] | None:
        if issubclass(kind, _SUBJECTS):
            return self._see
        if issubclass(kind, torch.distributed.ProcessGroup):
            return self._see_group
        if issubclass(kind, tuple | list):
            return self._see_sequence
        return self._see_mapping if issubclass(kind, dict) else None

    def _see_group(self, site: int, group: Any, _: FrameType) -> None:
        self._recorder.meshes.labels.note_variable(group, self._sites[site].variable)

    def _see_sequence(self, site: int, items: Any, frame: FrameType) -> None:
        base = tuple if isinstance(items, tuple) else list
        for index, item in enumerate(islice(base.__iter__(items), MOST_PER_CONTAINER)):
            if issubclass(type(item), torch.Tensor):
                self._see(site, item, frame, f"[{index}]")
            elif index >= 3:
                return

    def _see_mapping(self, site: int, items: dict[Any, Any], frame: FrameType) -> None:
        # A tokenizer names its vocabulary for each word.
        kinds = map(type, islice(dict.values(items), MOST_PER_CONTAINER))
        if _PLAIN_KINDS.issuperset(map(id, kinds)):
            return
        for key, item in islice(dict.items(items), MOST_PER_CONTAINER):
            if issubclass(type(item), torch.Tensor) and type(key) in (str, int):
                self._see(site, item, frame, f"[{key!r}]")

    def _see(self, site: int, subject: Any, frame: FrameType, label: str = "") -> None:
        recorder = self._recorder
        if self._counts[site] >= MOST_PER_SITE:
            return
        is_live = recorder.is_live()
        if not is_live and not (recorder.is_traced_by_script() and _has_plain_sizes(subject)):
            return
        if recorder.contexts.is_recomputing():
            return
        self._counts[site] += 1
        if isinstance(subject, torch.Tensor):
            if is_live and _is_traced(subject):
                return
            with torch._C.DisableTorchFunction():
                found = ("value", self._see_tensor(self._sites[site].variable, subject, is_live))
        elif isinstance(subject, DeviceMesh):
            found = ("mesh", recorder.meshes.mesh(subject, holds_tensors=False))
        else:
            found = ("module", recorder.modules.id(subject))
        if site not in self._ranges:
            self._ranges[site] = recorder.stacks.range(*self._sites[site][:5])
        record = ("seen", self._ranges[site], recorder.contexts.of_caller(frame), *found, label)
        if self._last.get(site) != record:
            self._last[site] = record
            recorder.writer.records.append(record)

    def _see_tensor(self, variable: str, tensor: torch.Tensor, is_live: bool) -> int:
        value = self._recorder.values.of(tensor).id
        self._spmd_types.note(tensor, value)
        if not is_live:
            return value
        if variable:
            self._training.variables.setdefault(value, variable)
        try:
            node = tensor.grad_fn
        except RuntimeError:
            # A view whose base was changed in a way that autograd forbids; the script's next use of
            # it will raise the same, at its own line.
            return value
        if node is not None and (value, node._sequence_nr()) not in self._watched:
            self._watched.add((value, node._sequence_nr()))
            watch_gradient(self._recorder, node, tensor.output_nr, value)
        return value


def _has_plain_sizes(subject: Any) -> bool:
    """A traced step runs the code only on fake tensors, whose types are still worth seeing."""
    if not isinstance(subject, torch.Tensor) or subject.layout != torch.strided:
        return False
    inner = subject._local_tensor if isinstance(subject, DTensor) else subject
    with torch._C.DisableTorchFunction():
        sizes = (*subject.shape, *inner.shape, *inner.stride(), inner.storage_offset())
    return type(inner) is FakeTensor and all(type(size) is int for size in sizes)


def _is_traced(tensor: torch.Tensor) -> bool:
    """Fake, functional and vmapped tensors stand for others."""
    is_sharded = type(tensor) not in PLAIN_TENSORS and isinstance(tensor, DTensor)
    inner = tensor._local_tensor if is_sharded else tensor
    traced = type(inner) in (FakeTensor, FunctionalTensor)
    return traced or torch._C._functorch.is_functorch_wrapped_tensor(inner)
