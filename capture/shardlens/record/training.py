"""Follows the training step: module calls, backward passes and optimizers."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.data_facts import report_samples
from shardlens.record.recorder import Recorder
from shardlens.record.stacks import NONE
from shardlens.tensors.operators import tensors_in

RootCall = Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], None]

_FEW_OPS = 20_000
_MANY_BYTES = 1 << 20


class Creation(NamedTuple):
    frame: int
    ops: int
    """How many ops had begun."""


class Training:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._steps = recorder.simulation.steps
        self._unnamed_leaves = 0
        self._first_call = math.inf
        self._stepped_in_backward = False
        self._phases_around_steps: list[str | None] = []
        self._numbers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self.variables: dict[int, str] = {}
        """The user's names for values that are no module's parameters."""
        self.optimizers: weakref.WeakKeyDictionary[Any, Creation] = weakref.WeakKeyDictionary()
        self.on_root_call: RootCall | None = None
        """Called before a module runs that no other module called."""

    def follow_modules(self, patches: Patches) -> None:
        recorder = self._recorder
        contexts, modules = recorder.contexts, recorder.modules

        def call(original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or not recorder.is_live():
                return original(module, *args, **kwargs)
            outer = contexts.module
            is_root = outer == NONE and contexts.backward_frame is None
            first = recorder.writer.ops
            if is_root:
                self._begin_root(module, args, kwargs)
            contexts.module = modules.id(module)
            modules.note_members(module, contexts.module)
            try:
                result = original(module, *args, **kwargs)
            finally:
                contexts.module = outer
            if is_root:
                self._end_root(module, result, first)
            return result

        events.module_call.subscribe(patches, call)

    def follow_steps(self, patches: Patches) -> None:
        self._steps.on_step = self._end_step
        self._steps.count_ops = lambda: self._recorder.writer.ops
        self._steps.on_loop_end = self._end_loop
        events.backward.subscribe(patches, self._run_backward)
        events.on_optimizer_step(patches, self._begin_optimizer_step, self._end_optimizer_step)
        patches.wrap("torch.optim:Optimizer.__init__", self._create_optimizer)

    def warm_up_where_needed(self) -> None:
        """Has a second step run, and reported, where the first may be unlike the rest."""
        recorder, steps = self._recorder, self._steps

        def is_needed(began: int | None) -> bool:
            # A few small collectives are not worth a second step of a large model.
            own, is_small = recorder.largest_own_collective, recorder.writer.ops < _FEW_OPS
            differs = own is not None and (is_small or own >= _MANY_BYTES)
            differs |= steps.first_may_differ or bool(steps.inferences)
            differs |= began is not None and self._first_call < began
            if needed := recorder.simulation.peers.vote(differs):
                recorder.writer.fact("warmed_up", **_known(began=began))
            return needed

        steps.needs_warm_up = is_needed

    def _end_step(self) -> None:
        if self._steps.is_warmed_up:
            self._recorder.writer.fact("steady_step")
        self._recorder.writer.mark("step")

    def _end_loop(self, began: int | None) -> None:
        resizes = self._recorder.values.resizes
        self._recorder.writer.fact("training_ended", resizes=resizes, **_known(began=began))

    def _begin_root(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        recorder = self._recorder
        if torch.is_grad_enabled() and recorder.contexts.forced is None:
            self._steps.begin_forward((recorder.stacks.current(sys._getframe()), id(module)))
        recorder.contexts.training |= recorder.contexts.forced is None
        recorder.contexts.computes(True)
        recorder.modules.name_tree(module)
        if self.on_root_call:
            self.on_root_call(module, args, kwargs)
        keywords = {id(value): keyword for keyword, value in reversed(kwargs.items())}
        inputs = tensors_in(tree_leaves((args, kwargs)))
        if torch.is_grad_enabled() and not any(tensor.requires_grad for tensor in inputs):
            report_samples(recorder, inputs)
        for index, tensor in enumerate(inputs):
            name = keywords.get(id(tensor)) or self._name_of(tensor, f"input{index}")
            recorder.modules.role(tensor, "input", name, recorder.modules.id(module))

    def _end_root(self, module: nn.Module, result: Any, first: int) -> None:
        recorder = self._recorder
        index = recorder.modules.id(module)
        outputs = tensors_in(tree_leaves(result))
        for tensor in outputs:
            recorder.modules.role(tensor, "output", "output", index)
        if outputs and not any(tensor.requires_grad for tensor in outputs):
            self._steps.inferences.append(index)
        recorder.writer.fact("model_call", first=first)
        if not recorder.contexts.forced:
            self._first_call = min(self._first_call, first)
        recorder.writer.mark("forward")

    def _run_backward(
        self, original: Function, /, roots: Any, tangents: Any, *args: Any, **kwargs: Any
    ) -> Any:
        recorder = self._recorder
        contexts = recorder.contexts
        if is_idle_backward(roots):
            return original(roots, tangents, *args, **kwargs)
        # `autograd.grad` is part of a step, not its end.
        accumulates = kwargs.get("accumulate_grad", False)
        self._steps.has_other_gradients |= not accumulates
        if not recorder.is_live() or contexts.backward_frame is not None:
            return original(roots, tangents, *args, **kwargs)
        if accumulates:
            self._steps.begin_backward(recorder.stacks.current(sys._getframe()))
        contexts.training = True
        for tensor in tensors_in(roots):
            recorder.modules.role(tensor, "loss", self._name_of(tensor, "loss"))
        for tensor in tensors_in(tangents):
            recorder.modules.role(tensor, "tangent", "tangent")
        leaves = [self._watch_leaf(node) for node in _accumulators(tensors_in(roots))]
        recorder.writer.mark("forward")
        try:
            with contexts.scope(backward_frame=sys._getframe(), module=NONE):
                result = original(roots, tangents, *args, **kwargs)
        finally:
            for _, hook in leaves:
                hook.remove()
        if accumulates:
            self._note_gradients([leaf for leaf, _ in leaves])
            contexts.end_backward()
            recorder.writer.mark("backward")
            self._steps.end_backward()
            if self._stepped_in_backward:
                self._stepped_in_backward = False
                self._steps.end_step()
        return result

    def _watch_leaf(self, node: Any) -> tuple[torch.Tensor, Any]:
        leaf = node.variable
        self._name_leaf(leaf)
        return leaf, watch_gradient(self._recorder, node, 0, self._recorder.values.of(leaf).id)

    def _name_leaf(self, leaf: torch.Tensor) -> tuple[int, str]:
        """Its module, which may be gone by now, and its name."""
        unnamed = f"leaf{self._unnamed_leaves}"
        owner = self._recorder.modules.role(leaf, "parameter", self._name_of(leaf, unnamed))
        self._unnamed_leaves += owner[1] == unnamed
        return owner

    def _note_gradients(self, leaves: list[torch.Tensor]) -> None:
        recorder = self._recorder
        loose = [(*self._name_leaf(leaf), leaf) for leaf in leaves]
        watched = {id(leaf) for leaf in leaves}
        for module, name, tensor in recorder.modules.parameters() + loose:
            if tensor.is_leaf and tensor.grad is not None:
                recorder.modules.role(tensor.grad, "gradient", name, module)
                # FSDP2 sets a sharded parameter's gradient itself, outside autograd.
                if id(tensor) not in watched:
                    of = recorder.values.of
                    recorder.writer.write("gradient", of(tensor).id, of(tensor.grad).id)

    def _create_optimizer(
        self, original: Function, optimizer: Any, /, *args: Any, **kwargs: Any
    ) -> None:
        # Its address could be that of one that is gone, in one run and not in the next.
        self._numbers.setdefault(optimizer, len(self._steps.optimizers))
        self._steps.optimizers.add(self._numbers[optimizer])
        original(optimizer, *args, **kwargs)
        frame = self._recorder.stacks.current(sys._getframe())
        self.optimizers[optimizer] = Creation(frame, self._recorder.writer.ops)

    def _begin_optimizer_step(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        contexts = self._recorder.contexts
        self._phases_around_steps.append(contexts.forced)
        # A closure is the forward and the backward pass.
        outside = functools.partial(contexts.scope, forced=contexts.forced)
        contexts.forced = "optimizer"
        if callable(kwargs.get("closure")):
            return args, kwargs | {"closure": _within(outside, kwargs["closure"])}
        if len(args) == 2 and callable(args[1]):
            return (args[0], _within(outside, args[1])), kwargs
        return None

    def _end_optimizer_step(self, optimizer: Any, *_: Any) -> None:
        recorder = self._recorder
        recorder.contexts.forced = self._phases_around_steps.pop()
        owners = {id(tensor): (m, name) for m, name, tensor in recorder.modules.parameters()}
        for parameter, state in optimizer.state.items():
            if isinstance(parameter, torch.Tensor):
                module, name = owners.get(id(parameter), (NONE, self._name_of(parameter, "leaf")))
                for tensor in tensors_in(tree_leaves(state)):
                    recorder.modules.role(tensor, "optimizer_state", name, module)
        if recorder.contexts.backward_frame is not None:
            self._stepped_in_backward = True
        else:
            self._steps.end_update(self._numbers.get(optimizer, id(optimizer)))

    def _name_of(self, tensor: torch.Tensor, fallback: str) -> str:
        return self.variables.get(self._recorder.values.of(tensor).id, fallback)


def _known(**fields: int | None) -> dict[str, int]:
    return {name: value for name, value in fields.items() if value is not None}


def _within(scope: Callable[[], AbstractContextManager[None]], closure: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        with scope():
            return closure(*args, **kwargs)

    return call


def is_idle_backward(roots: Any) -> bool:
    """Scripts call `backward` on a bare leaf to start autograd's threads early."""
    return all(isinstance(root, torch.Tensor) and root.is_leaf for root in roots)


def watch_gradient(recorder: Recorder, node: Any, output: int, value: int) -> Any:
    """Records the gradient that reaches an output of an autograd node. Returns a handle."""

    def arrive(gradients: tuple[torch.Tensor | None, ...]) -> None:
        gradient = gradients[output]
        if gradient is not None and recorder.is_live():
            recorder.writer.write("gradient", value, recorder.values.of(gradient).id)

    return node.register_prehook(arrive)


def _accumulators(roots: list[torch.Tensor]) -> Iterator[Any]:
    """The nodes that will add to leaves' gradients, in an order that is the same in every run."""
    pending = [root.grad_fn for root in roots if root.grad_fn is not None]
    seen = set(pending)
    while pending:
        node = pending.pop()
        if isinstance(node, torch._C._functions.AccumulateGrad):
            yield node
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                pending.append(following)
