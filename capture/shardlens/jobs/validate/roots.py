"""Follows the modules that the script calls, and the gradients, through the first training step."""

from __future__ import annotations

import enum
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves

from shardlens.jobs.validate.observer import Observer
from shardlens.jobs.validate.outline import Held, Root, RootCall
from shardlens.jobs.validate.spreads import holds_numbers
from shardlens.jobs.validate.unsharding import Journal, slots_of, unwrapped
from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder
from shardlens.tensors.operators import tensors_in

_SIMPLE = (type(None), bool, int, float, str, enum.Enum, torch.dtype, torch.device)
_sequence_number = torch._C._autograd._get_sequence_nr


class Template(NamedTuple):
    """What it takes, besides tensors, to make a call again."""

    leaves: list[Any]
    structure: Any
    settings: list[tuple[nn.Module, dict[str, Any]]]
    autocast: dict[str, torch.dtype]
    grad_enabled: bool


class Followed:
    """The part of a `Root` that stays in the rank's process."""

    def __init__(self, module: nn.Module, root: Root) -> None:
        self.module = module
        self.root = root
        self.members = {slot.name: slot.table[slot.key] for slot in slots_of(module)}
        self.templates: list[Template] = []
        self.exits: dict[Any, list[Any]] = {}
        """For the autograd node of an output, those of the call's inputs."""
        self.nodes: list[range] = []


class Roots:
    def __init__(self, observer: Observer, recorder: Recorder, journal: Journal) -> None:
        self.followed: dict[nn.Module, Followed] = {}
        self._observer = observer
        self._lineage = observer.lineage
        self._recorder = recorder
        self._journal = journal
        self._lineage.parallelizing = lambda: journal.is_open
        self._leaves: dict[int, torch.Tensor] = {}
        self._gradients: list[tuple[str, Held]] = []
        self._inside = False
        self._accumulates = False
        self._ended = False

    def install(self, patches: Patches) -> None:
        events.module_call.subscribe(patches, self._call_module)
        events.backward.subscribe(patches, self._run_backward)
        events.on_optimizer_step(patches, lambda *_: self.end_step() if self._gradients else None)

    def end_step(self) -> None:
        if self._ended:
            return
        self._ended = True
        context = self._recorder.contexts.current()
        for followed in self.followed.values():
            followed.root.final_gradients = dict(self._hold(followed.members, context))
        now = list(self._hold(self._named_leaves(), context))
        self._lineage.outline.gradients = now if len(now) == len(self._gradients) else []

    def _call_module(self, original: Function, module: nn.Module, /, *args: Any, **kw: Any) -> Any:
        in_backward = self._recorder.contexts.backward_frame is not None
        if self._inside or self._ended or in_backward or not self._recorder.is_live():
            return original(module, *args, **kw)
        if _infers_shapes():
            return original(module, *args, **kw)
        self._inside = True
        try:
            return self._follow(module, (args, kw), lambda: original(module, *args, **kw))
        finally:
            self._inside = False

    def _follow(self, module: nn.Module, given: Any, call: Callable[[], Any]) -> Any:
        lineage = self._lineage
        leaves, structure = tree_flatten(given)
        inputs = tensors_in(leaves)
        followed = self.followed.get(module) or self._begin(module)
        tensors = [*followed.members.values(), *inputs]
        if not followed.members or not all(map(holds_numbers, tensors)):
            return call()
        if module not in self.followed:
            self.followed[module] = followed
            lineage.outline.roots.append(followed.root)
        if not all(isinstance(leaf, (torch.Tensor, *_SIMPLE)) for leaf in leaves):
            followed.root.doubt = "it is given an object that may hold state"

        context, first = self._recorder.contexts.current(), len(lineage.outline.steps)
        members = {name: lineage.snapshot(tensor) for name, tensor in self._members(followed)}
        record = RootCall(context, range(0), members, list(map(lineage.snapshot, inputs)))
        template = Template(leaves, structure, _settings(module), *_modes())
        entries, first_node = [tensor.grad_fn for tensor in inputs], _sequence_number()
        result = call()
        record.steps = range(first, len(lineage.outline.steps))
        outputs = tensors_in(tree_leaves(result))
        if all(map(holds_numbers, outputs)):
            followed.root.calls.append(record)
            followed.templates.append(template)
            followed.nodes.append(range(first_node, _sequence_number()))
            record.outputs = [lineage.witness(tensor, context) for tensor in outputs]
            for position, tensor in enumerate(outputs):
                if tensor.grad_fn is not None:
                    followed.exits[tensor.grad_fn] = entries
                    tensor.register_hook(self._tangent_hook(followed.root, record, position))
        return result

    def _begin(self, module: nn.Module) -> Followed:
        averaged = {s.name: self._journal.averaging(module, s) for s in slots_of(module)}
        ids = {self._recorder.modules.id(member) for member in module.modules()}
        name = type(unwrapped(module)).__name__.removeprefix("FSDP")
        return Followed(module, Root(name, ids, {k: v for k, v in averaged.items() if v}))

    def _members(self, followed: Followed) -> Iterator[tuple[str, torch.Tensor]]:
        """FSDP may leave gathered parameters in their slots; a buffer may have been replaced."""
        for slot in slots_of(followed.module):
            is_buffer = slot.table is slot.owner._buffers
            first = followed.members.get(slot.name)
            yield slot.name, slot.table[slot.key] if is_buffer or first is None else first

    def _tangent_hook(self, root: Root, call: RootCall, position: int) -> Callable[..., None]:
        def arrive(gradient: torch.Tensor | None) -> None:
            if self._ended or gradient is None:
                return
            if not self._accumulates:
                root.gradient_doubt = "the script also differentiates it with `autograd.grad`"
            self._observer.await_receives([gradient])
            call.tangents.setdefault(position, []).append(self._lineage.snapshot(gradient))

        return arrive

    def _run_backward(self, original: Function, /, roots: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if self._ended or recorder.contexts.backward_frame is not None or not recorder.is_live():
            return original(roots, *args, **kwargs)
        if not kwargs.get("accumulate_grad"):
            return original(roots, *args, **kwargs)
        context = recorder.contexts.current()
        if _of_parameters(self._hold(self._named_leaves(), context)) != _of_parameters(
            self._gradients
        ):
            # The script has used and cleared the gradients without an optimizer.
            self._ended = True
            return original(roots, *args, **kwargs)
        starts = [tensor.grad_fn for tensor in tensors_in(roots)]
        for node in _reachable(starts, {}):
            if (leaf := getattr(node, "variable", None)) is not None:
                self._leaves.setdefault(id(leaf), leaf)
        for followed in self.followed.values():
            _look_for_other_paths(followed, starts)
        self._accumulates = True
        try:
            result = original(roots, *args, **kwargs)
        finally:
            self._accumulates = False
        self._gradients = list(self._hold(self._named_leaves(), context))
        for followed in self.followed.values():
            followed.root.gradients = dict(self._hold(followed.members, context))
        return result

    def _named_leaves(self) -> dict[str, torch.Tensor]:
        """Parameters by their names, and other leaves by their order."""
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for index, followed in enumerate(self.followed.values()):
            prefix = f"{followed.root.class_name} {index}: " if len(self.followed) > 1 else ""
            for name, tensor in followed.members.items():
                named.setdefault(id(tensor), (prefix + name, tensor))
        others = [leaf for key, leaf in self._leaves.items() if key not in named]
        others = [leaf for leaf in others if leaf.grad is not None]
        return dict(named.values()) | {f"#{i}": leaf for i, leaf in enumerate(others)}

    def _hold(self, tensors: dict[str, torch.Tensor], context: int) -> Iterator[tuple[str, Held]]:
        for name, tensor in tensors.items():
            if tensor.is_leaf and tensor.grad is not None and holds_numbers(tensor.grad):
                yield name, self._lineage.witness(tensor.grad, context)


def _of_parameters(gradients: Iterable[tuple[str, Held]]) -> dict[str, Held]:
    """All of them, if no module has one. A pipeline clears those of its inputs at once."""
    every = dict(gradients)
    return {name: held for name, held in every.items() if not name.startswith("#")} or every


def _infers_shapes() -> bool:
    """A pipeline calls each stage once on made-up inputs, to learn the shapes of its outputs."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    callers = {
        frame.f_code.co_name
        for frame in frames
        if frame.f_globals.get("__name__") == "torch.distributed.pipelining.stage"
    }
    return bool(callers) and "forward_one_chunk" not in callers


def _settings(module: nn.Module) -> list[tuple[nn.Module, dict[str, Any]]]:
    """`training`, counters and the like."""
    return [
        (member, {k: v for k, v in vars(member).items() if type(v) in (bool, int, float)})
        for member in module.modules()
    ]


def _modes() -> tuple[dict[str, torch.dtype], bool]:
    enabled = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
    return {device: torch.get_autocast_dtype(device) for device in enabled}, torch.is_grad_enabled()


def _reachable(starts: list[Any], shortcuts: dict[Any, list[Any]]) -> Iterator[Any]:
    """Autograd nodes. One in `shortcuts` is left out, and leads to the nodes listed for it."""
    pending, seen = list(starts), {None}
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if node in shortcuts:
            pending += shortcuts[node]
        else:
            yield node
            pending += [following for following, _ in node.next_functions]


def _look_for_other_paths(followed: Followed, starts: list[Any]) -> None:
    """The reference gets the gradients of the module's outputs, and knows of no others."""
    members = {id(tensor) for tensor in followed.members.values()}
    for node in _reachable(starts, followed.exits):
        if hasattr(node, "variable"):
            inside = id(node.variable) in members
        else:
            inside = any(node._sequence_nr() in numbers for numbers in followed.nodes)
        if inside:
            followed.root.gradient_doubt = "the loss depends on it not only through its outputs"
    if any(t._backward_hooks or t._post_accumulate_grad_hooks for t in followed.members.values()):
        followed.root.gradient_doubt = "hooks of the script change its gradients"
