"""Follows the modules that the script calls, and the gradients, through the first training step."""

from __future__ import annotations

import dataclasses
import enum
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_leaves

from shardlens.jobs.validate.errors import own_code
from shardlens.jobs.validate.recording.observer import Moment, Observer
from shardlens.jobs.validate.recording.shards import holds_numbers
from shardlens.jobs.validate.references.unsharding import Journal, slots_of, unwrapped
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


@dataclasses.dataclass
class ModuleCall:
    """`server/analysis/validation/recording.h` documents this and `TopLevelModule`."""

    context: int
    ops: tuple[int, int]
    members: list[tuple[str, Moment]]
    inputs: list[Moment]
    outputs: list[Moment] = dataclasses.field(default_factory=list)
    tangents: list[tuple[int, Moment]] = dataclasses.field(default_factory=list)
    input_gradients: list[tuple[int, Moment]] = dataclasses.field(default_factory=list)


@dataclasses.dataclass
class TopLevelModule:
    class_name: str
    modules: list[int]
    averaged: list[tuple[str, tuple[tuple[int, ...], float]]]
    calls: list[ModuleCall] = dataclasses.field(default_factory=list)
    gradients: list[tuple[str, Moment]] = dataclasses.field(default_factory=list)
    final_gradients: list[tuple[str, Moment]] = dataclasses.field(default_factory=list)
    takes_objects: bool = False
    in_autograd_grad: bool = False
    has_other_paths: bool = False
    has_gradient_hooks: bool = False


class Followed:
    """A top-level module, with what stays in the rank's process."""

    def __init__(
        self, module: nn.Module, members: dict[str, torch.Tensor], told: TopLevelModule
    ) -> None:
        self.module = module
        self.members = members
        self.told = told
        self.templates: list[Template] = []
        self.exits: dict[Any, list[Any]] = {}
        """For the autograd node of an output, those of the call's inputs."""
        self.nodes: list[range] = []


class TopLevelModules:
    def __init__(self, observer: Observer, recorder: Recorder, journal: Journal) -> None:
        self.followed: dict[nn.Module, Followed] = {}
        self.gradient_by_leaf: dict[int, Moment] = {}
        """For the id of one of the `named_leaves`, its gradient when the step ended."""
        self.first_seen: dict[int, tuple[Moment, int]] = {}
        """For the id of such a tensor, its moment and the context when it was first used."""
        self._observer = observer
        self._recorder = recorder
        self._journal = journal
        self._leaves: dict[int, torch.Tensor] = {}
        self._after_backward: dict[str, tuple[int, int]] = {}
        """The states of the gradients."""
        self._gradients: list[tuple[str, Moment]] = []
        self._inside = False
        self._accumulates = False
        self._ended = False
        self._was_called = False
        """A module was, since the last backward pass began."""

    def install(self, patches: Patches) -> None:
        def begin_update(*_: Any) -> None:
            if self._leaves:
                self.end_step()

        events.module_call.subscribe(patches, self._call_module)
        events.backward.subscribe(patches, self._run_backward)
        events.on_optimizer_step(patches, begin_update)

    def describe(self) -> dict[str, Any]:
        """Fields of the server's `Recording`."""
        modules = [dataclasses.asdict(followed.told) for followed in self.followed.values()]
        return {"modules": modules, "gradients": self._gradients}

    def end_step(self) -> None:
        if self._ended:
            return
        self._ended = True
        with own_code:
            context = self._recorder.contexts.current()
            for followed in self.followed.values():
                followed.told.final_gradients = self._witness(followed.members, context)
            _look_for_ties(list(self.followed.values()))
            leaves = self.named_leaves()
            now = self._witness(leaves, context)
            self._gradients = now if len(now) == len(self._after_backward) else []
            self.gradient_by_leaf = {id(leaves[name]): each for name, each in self._gradients}

    def _call_module(self, original: Function, module: nn.Module, /, *args: Any, **kw: Any) -> Any:
        in_backward = self._recorder.contexts.backward_frame is not None
        if self._inside or self._ended or in_backward or not self._recorder.is_live():
            return original(module, *args, **kw)
        if _infers_shapes():
            return original(module, *args, **kw)
        self._inside = self._was_called = True
        try:
            with own_code:
                end_call = self._begin_call(module, (args, kw))
            result = original(module, *args, **kw)
            with own_code:
                end_call(result)
            return result
        finally:
            self._inside = False

    def _begin_call(self, module: nn.Module, given: Any) -> Callable[[Any], None]:
        """Returns what takes the call's result."""
        observer, writer = self._observer, self._recorder.writer
        leaves, structure = tree_flatten(given)
        inputs = tensors_in(leaves)
        followed = self.followed.get(module) or self._follow(module)
        if not followed.members or not all(
            map(holds_numbers, [*followed.members.values(), *inputs])
        ):
            return lambda _: None
        self.followed[module] = followed
        told = followed.told
        told.takes_objects |= not all(isinstance(x, (torch.Tensor, *_SIMPLE)) for x in leaves)

        context, first_op = self._recorder.contexts.current(), writer.ops
        members = [(name, observer.moment(tensor)) for name, tensor in self._members(followed)]
        for tensor in followed.members.values():
            self._see(tensor, context)
        call = ModuleCall(context, (0, 0), members, list(map(observer.moment, inputs)))
        template = Template(leaves, structure, _settings(module), *_modes())
        entries, first_node = [tensor.grad_fn for tensor in inputs], _sequence_number()

        for position, tensor in enumerate(inputs):
            if tensor.requires_grad:
                self._await_gradient(tensor, call, position)

        def end_call(result: Any) -> None:
            outputs = tensors_in(tree_leaves(result))
            if not all(map(holds_numbers, outputs)):
                return
            told.calls.append(call)
            followed.templates.append(template)
            followed.nodes.append(range(first_node, _sequence_number()))
            call.ops = (first_op, writer.ops)
            call.outputs = [observer.witness(tensor, context) for tensor in outputs]
            for position, tensor in enumerate(outputs):
                if tensor.grad_fn is not None:
                    followed.exits[tensor.grad_fn] = entries
                    tensor.register_hook(self._tangent_hook(told, call, position))

        return end_call

    def _follow(self, module: nn.Module) -> Followed:
        averaging = {s.name: self._journal.averaging(module, s) for s in slots_of(module)}
        averaged = [(name, found) for name, found in averaging.items() if found]
        ids = [self._recorder.modules.id(member) for member in module.modules()]
        name = type(unwrapped(module)).__name__.removeprefix("FSDP")
        told = TopLevelModule(name, ids, averaged)
        return Followed(module, self._journal.members_of(module), told)

    def _members(self, followed: Followed) -> Iterator[tuple[str, torch.Tensor]]:
        """A buffer may have been replaced."""
        for slot in slots_of(followed.module):
            is_buffer = slot.table is slot.owner._buffers
            first = followed.members.get(slot.name)
            yield slot.name, slot.table[slot.key] if is_buffer or first is None else first

    def _tangent_hook(self, told: TopLevelModule, call: ModuleCall, position: int) -> Function:
        def arrive(gradient: torch.Tensor | None) -> None:
            if self._ended or gradient is None:
                return
            with own_code:
                told.in_autograd_grad |= not self._accumulates
                call.tangents.append((position, self._observer.moment(gradient)))

        return arrive

    def _await_gradient(self, tensor: torch.Tensor, call: ModuleCall, position: int) -> None:
        """A pipeline receives the inputs of later calls into the same tensor."""

        def arrive(gradient: torch.Tensor | None) -> None:
            if gradient is not None and not self._ended and position not in dict(arrivals):
                with own_code:
                    arrivals.append((position, self._observer.moment(gradient)))

        arrivals = call.input_gradients
        tensor.register_hook(arrive)

    def _run_backward(self, original: Function, /, losses: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if self._ended or recorder.contexts.backward_frame is not None or not recorder.is_live():
            return original(losses, *args, **kwargs)
        if not kwargs.get("accumulate_grad"):
            return original(losses, *args, **kwargs)
        with own_code:
            context = recorder.contexts.current()
            # The script may have used and cleared the gradients without an optimizer.
            now, before = map(self._of_parameters, (self._states(), self._after_backward))
            # A loss in chunks takes the head's gradients out, and hands them in with the last pass.
            self._ended = now != before and (self._was_called or not self.followed)
            self._was_called = False
            if not self._ended:
                self._note_leaves([tensor.grad_fn for tensor in tensors_in(losses)], context)
        if self._ended:
            return original(losses, *args, **kwargs)
        self._accumulates = True
        try:
            result = original(losses, *args, **kwargs)
        finally:
            self._accumulates = False
        with own_code:
            self._after_backward = self._states()
            for followed in self.followed.values():
                followed.told.gradients = self._witness(followed.members, context)
        return result

    def _see(self, tensor: torch.Tensor, context: int) -> None:
        if id(tensor) not in self.first_seen and holds_numbers(tensor):
            self.first_seen[id(tensor)] = (self._observer.moment(tensor), context)

    def _note_leaves(self, starts: list[Any], context: int) -> None:
        for node in _reachable(starts, {}):
            if (leaf := getattr(node, "variable", None)) is not None:
                self._leaves.setdefault(id(leaf), leaf)
                self._see(leaf, context)
        for followed in self.followed.values():
            _look_for_other_paths(followed, starts)

    def named_leaves(self, with_gradient: bool = True) -> dict[str, torch.Tensor]:
        """Parameters by their names, and other leaves by their order."""
        named: dict[int, tuple[str, torch.Tensor]] = {}
        for index, followed in enumerate(self.followed.values()):
            taken = {name for name, _ in named.values()}
            prefix = f"{followed.told.class_name} {index}: " if taken & {*followed.members} else ""
            for name, tensor in followed.members.items():
                named.setdefault(id(tensor), (prefix + name, tensor))
        others = [leaf for key, leaf in self._leaves.items() if key not in named]
        others = [leaf for leaf in others if leaf.grad is not None or not with_gradient]
        return dict(named.values()) | {f"#{i}": leaf for i, leaf in enumerate(others)}

    def _of_parameters(self, gradients: dict[str, Any]) -> dict[str, Any]:
        """All of them, if no module is trained. A pipeline clears those of its inputs at once."""
        members = (each for own in self.followed.values() for each in own.members.values())
        if not any(member.requires_grad for member in members):
            return gradients
        return {name: each for name, each in gradients.items() if not name.startswith("#")}

    def _states(self) -> dict[str, tuple[int, int]]:
        gradients = _gradients_of(self.named_leaves())
        return {name: self._observer.state_of(gradient) for name, gradient in gradients}

    def _witness(self, tensors: dict[str, torch.Tensor], context: int) -> list[tuple[str, Moment]]:
        gradients = _gradients_of(tensors)
        return [(name, self._observer.witness(gradient, context)) for name, gradient in gradients]


def _gradients_of(tensors: dict[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    for name, tensor in tensors.items():
        if tensor.is_leaf and tensor.grad is not None and holds_numbers(tensor.grad):
            yield name, tensor.grad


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


def _look_for_ties(all_followed: list[Followed]) -> None:
    """Under FSDP, autograd does not show that two modules add to one parameter's gradient."""
    layers: dict[int, set[nn.Module]] = defaultdict(set)
    holders: dict[int, set[Followed]] = defaultdict(set)
    for followed in all_followed:
        for layer in followed.module.modules():
            for parameter in layer.parameters(recurse=False):
                layers[id(parameter)].add(layer)
                holders[id(parameter)].add(followed)
    for key, sharing in holders.items():
        for followed in sharing:
            followed.told.has_other_paths |= len(sharing) > 1 and len(layers[key]) > 1


def _look_for_other_paths(followed: Followed, starts: list[Any]) -> None:
    """The reference gets the gradients of the module's outputs, and knows of no others."""
    members = {id(tensor) for tensor in followed.members.values()}
    for node in _reachable(starts, followed.exits):
        if hasattr(node, "variable"):
            inside = id(node.variable) in members
        else:
            inside = any(node._sequence_nr() in numbers for numbers in followed.nodes)
        followed.told.has_other_paths |= inside
    followed.told.has_gradient_hooks |= any(
        tensor._backward_hooks or tensor._post_accumulate_grad_hooks
        for tensor in followed.members.values()
    )
