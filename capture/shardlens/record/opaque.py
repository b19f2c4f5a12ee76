"""Records work that is no operator of the dispatcher as one op: FlexAttention, Triton, objects."""

from __future__ import annotations

from collections import deque
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from shardlens.patching.limit import SimulationLimit
from shardlens.record.recorder import Recorder
from shardlens.record.values import has_own_dispatch
from shardlens.tensors.shape_only import Layout, is_large

_DENSE = torch._C.DispatchKey.CompositeExplicitAutograd
_REMEMBERED_CALLS = 16


class Opaque:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._inferred: deque[tuple[object, Any]] = deque(maxlen=_REMEMBERED_CALLS)
        """Calls of higher-order operators with their fake results, since layers repeat them."""

    def exchange(self, name: str, kind: str, group: dist.ProcessGroup, peer: int) -> None:
        """A collective on Python objects. Their sizes may differ between ranks, so it has none."""
        recorder = self._recorder
        if recorder.is_live():
            fields = {"kind": kind, "group": recorder.meshes.group(group), "peer": peer}
            fields |= {"bytes": 0, "dtype": "object", "reduce": "", "sends": []}
            fields["backend"] = recorder.simulation.backends.for_objects(group)
            call = recorder.calls.pseudo(f"distributed.{name}", "collective", 0, collective=fields)
            recorder.write_op(call, [], [])

    def launch(self, name: str, tensors: list[torch.Tensor], written: list[int]) -> None:
        """A Triton or CUDA kernel, which leaves made-up values in the tensors that it writes."""
        if self._recorder.observer:
            raise SimulationLimit(
                f"the kernel `{name}` cannot be run for validation",
                "select a code path without it with the target's `validate-args`",
            )
        if self._recorder.paused and get_proxy_mode():
            raise RuntimeError(f"the launch of `{name}` would be missing from a traced graph")
        for tensor in tensors:
            if has_own_dispatch(type(tensor)) and hasattr(tensor, "placements"):
                raise TypeError(
                    f"the kernel `{name}` got a DTensor, which has no memory of its own; "
                    "pass it `to_local()`, or wrap the call in `local_map`"
                )
        self._overwrite(name, tensors, written)

    def make_up(self, tensor: torch.Tensor) -> None:
        """Overwrites a tensor with numbers of unknown origin, such as a checkpoint's."""
        arena = self._recorder.simulation.arena
        with torch._C._DisableTorchDispatch():
            source = arena.tensor(Layout.of(tensor))
        with torch.no_grad():
            tensor.copy_(source)

    def run_higher_order(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Called within the recorder's handler, so with no dispatch mode active."""
        recorder = self._recorder
        name = operator.name()
        if name == "cond":
            branch = args[1] if recorder.run_inside(bool, args[:1], {}) else args[2]
            return recorder.run_inside(branch, tuple(args[3]), {})
        # Compiled code would have waited for these.
        args, kwargs = tree_map_only(
            AsyncCollectiveTensor,
            lambda pending: recorder.run_inside(pending.trigger_wait, (), {}),
            (args, kwargs),
        )
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        if any(has_own_dispatch(type(tensor)) for tensor in tensors):
            return NotImplemented
        is_flex = name.startswith("flex_attention")
        if name in _TRANSPARENT or (is_flex and recorder.observer):
            return recorder.run_inside(operator.py_kernels[_DENSE], args, kwargs)
        inputs = [recorder.values.of(tensor) for tensor in tensors]
        inferred = not recorder.observer and (is_flex or any(v.storage.shape_only for v in inputs))
        result = self._infer(operator, args, kwargs) if inferred else operator(*args, **kwargs)
        made_up = inferred or any(value.storage.made_up for value in inputs)
        outputs = [
            recorder.values.of(leaf, made_up)
            for leaf in tree_leaves(result)
            if isinstance(leaf, torch.Tensor)
        ]
        call = recorder.calls.pseudo(f"higher_order.{name}", "compute", len(inputs))
        recorder.write_op(call, inputs, outputs)
        return result

    def _infer(self, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def fake(tensor: torch.Tensor) -> torch.Tensor:
            return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype)

        def build(tensor: torch.Tensor) -> torch.Tensor:
            layout = Layout.of(tensor)
            if is_large(layout.dtype, layout.span):
                return self._recorder.simulation.arena.tensor(layout)
            return fake(tensor).fill_(tensor.is_floating_point())

        with torch._C.DisableTorchFunction():
            leaves, structure = tree_flatten((args, kwargs))
            described = [Layout.of(x) if isinstance(x, torch.Tensor) else x for x in leaves]
            call = (operator, described, structure)
            result = next((result for known, result in self._inferred if known == call), None)
            if result is None:
                with FakeTensorMode(allow_non_fake_inputs=True):
                    args, kwargs = tree_map_only(torch.Tensor, fake, (args, kwargs))
                    result = operator(*args, **kwargs)
                # Any other function may hold tensors, and give another result the next time.
                if all(isinstance(x, torch.fx.GraphModule) for x in leaves if callable(x)):
                    self._inferred.append((call, result))
            return tree_map_only(torch.Tensor, build, result)

    def _overwrite(self, name: str, tensors: list[torch.Tensor], written: list[int]) -> None:
        recorder = self._recorder
        if not recorder.is_live():
            return
        inputs = [recorder.values.of(tensor) for tensor in tensors]
        for position in written:
            tensor, storage = tensors[position], inputs[position].storage
            storage.made_up = True
            small = not (storage.shape_only or is_large(tensor.dtype, tensor.numel()))
            if small and tensor.is_floating_point():
                with torch._C._DisableTorchDispatch():
                    tensor.data.fill_(1)
        call = recorder.calls.pseudo(name, "compute", len(inputs), writes=written)
        recorder.write_op(call, inputs, [inputs[position] for position in written])


# These only call other code, whose ops are recorded.
_TRANSPARENT = ("triton_kernel_wrapper_mutation", "triton_kernel_wrapper_functional")
