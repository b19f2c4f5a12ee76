"""Tells DDP's work from the model's. Its reducer is native code, known only by when it runs."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd.graph import get_gradient_edge

from shardlens.patching import resolution
from shardlens.patching.patches import Function, Patches
from shardlens.record.contexts import Place
from shardlens.record.recorder import Recorder


def follow_ddp(patches: Patches, recorder: Recorder) -> None:
    """Puts the reduction of gradients on the call of the wrapped model."""
    contexts = recorder.contexts
    calls: dict[int, Place] = {}
    accumulators: list[Any] = []
    wrapped: weakref.WeakSet[Any] = weakref.WeakSet()

    def create_reducer(original: Function, ddp: Any, parameters: Any, /, *args: Any) -> None:
        key = id(ddp)

        def begin() -> None:
            contexts.agent, contexts.pinned = "ddp", calls.get(key)

        def end() -> None:
            contexts.agent, contexts.pinned = "", None

        original(ddp, parameters, *args)
        wrapped.add(ddp)
        recorder.simulation.steps.first_may_differ = True  # It forms its buckets after that.
        # The reducer's hooks, and the callback that one of them queues, fall between these.
        for parameter in parameters:
            parameter.register_post_accumulate_grad_hook(lambda _: _now_and_at_the_end(begin))
            with torch._C._DisableTorchDispatch():
                accumulators.append(get_gradient_edge(parameter).node)
            accumulators[-1].register_hook(lambda *_: _now_and_at_the_end(end))

    def prepare(original: Function, ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not recorder.is_live():
            return original(ddp, *args, **kwargs)
        frame = recorder.stacks.current(sys._getframe())
        calls[id(ddp)] = Place(frame, recorder.modules.id(ddp.module), contexts.region)
        with contexts.scope(agent="ddp"):
            return original(ddp, *args, **kwargs)

    wrapper = "torch.nn.parallel:DistributedDataParallel"
    patches.enclose(f"{wrapper}.__init__", lambda: contexts.scope(agent="ddp"))
    patches.wrap(f"{wrapper}._ddp_init_helper", create_reducer)
    patches.wrap(f"{wrapper}._pre_forward", prepare)
    # Once, before the second iteration, the ranks agree on the order of buckets or prefetches.
    for agreement in (
        "torch.distributed:Reducer._rebuild_buckets",
        "deepspeed.runtime.zero.partitioned_param_coordinator:assert_ints_same_as_other_ranks",
    ):
        patches.enclose(agreement, lambda: contexts.scope(forced="setup"))
    if not resolution.exists(f"{wrapper}._check_reducer_finalized"):
        return
    patches.set_own(
        recorder.simulation.steps, "dooms_next_step", lambda: any(map(_is_waiting, wrapped))
    )


def _is_waiting(ddp: Any) -> bool:
    """A parameter got no gradient, so its bucket was not reduced. The next forward pass raises."""
    try:
        ddp._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def _now_and_at_the_end(callback: Callable[[], None]) -> None:
    callback()
    torch.autograd.Variable._execution_engine.queue_callback(callback)
