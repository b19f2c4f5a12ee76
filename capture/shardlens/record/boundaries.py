"""Records the DTensor functions that are no operators (docs/protocol.md, "Boundaries")."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder
from shardlens.record.values import Value

_API = "torch.distributed.tensor._api"

AUTOGRAD_BOUNDARIES = {
    f"{_API}:_ToTorchTensor.forward": "to_local",
    f"{_API}:_ToTorchTensor.backward": "from_local",
    f"{_API}:_FromTorchTensor.forward": "from_local",
    f"{_API}:_FromTorchTensor.backward": "to_local",
    "torch.distributed.tensor._redistribute:Redistribute.forward": "redistribute",
    "torch.distributed.tensor._redistribute:Redistribute.backward": "redistribute",
}
"""These are patched, since Dynamo knows the public functions by identity."""
IMPLICIT_REDISTRIBUTION = "torch.distributed.tensor._dispatch:redistribute_local_tensor"


class Boundaries:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._open = ""

    def install(self, patches: Patches) -> None:
        patches.wrap(f"{_API}:DTensor.to_local", self._boundary("to_local", 0))
        for target, name in AUTOGRAD_BOUNDARIES.items():
            patches.wrap(target, self._boundary(name, 1))
        patches.wrap(f"{_API}:distribute_tensor", self._boundary("distribute", 0), everywhere=True)
        patches.wrap(f"{_API}:redistribute_local_tensor", self._by_specs("redistribute"))
        patches.wrap(IMPLICIT_REDISTRIBUTION, self._by_specs("implicit_redistribute"))

    def _boundary(self, name: str, operand: int) -> Function:
        recorder = self._recorder

        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            tensor: Any = args[operand] if len(args) > operand else kwargs.get("tensor")
            if self._open == name or not self._records(tensor):
                return original(*args, **kwargs)
            if name != "distribute":
                recorder.contexts.computes(torch.is_grad_enabled() and tensor.requires_grad)
            value = recorder.values.of(tensor)
            if name == "from_local":
                recorder.values.digest(value, tensor)
            return self._enclose(name, value, (tensor,), lambda: original(*args, **kwargs), None)

        return call

    def _by_specs(self, name: str) -> Function:
        """For where torch redistributes a shard without making DTensors of either side."""
        values = self._recorder.values

        def call(
            original: Function, /, local: torch.Tensor, *args: Any, **kwargs: Any
        ) -> torch.Tensor:
            if len(args) < 2 or not self._records(local) or args[0].tensor_meta is None:
                return original(local, *args, **kwargs)
            source, target = args[:2]
            if target.tensor_meta is None:
                target = type(target)(target.mesh, target.placements, source.tensor_meta)
            return self._enclose(
                name,
                values.of_spec(source, values.of(local)),
                (local, source, target),
                lambda: original(local, *args, **kwargs),
                lambda result: [values.of_spec(target, values.of(result))],
            )

        return call

    def _records(self, tensor: Any) -> bool:
        return isinstance(tensor, torch.Tensor) and self._recorder.is_live() and not tensor.is_meta

    def _enclose(
        self,
        name: str,
        value: Value,
        operands: tuple[Any, ...],
        run: Callable[[], Any],
        outputs: Callable[[Any], list[Value]] | None,
    ) -> Any:
        recorder = self._recorder
        full_name = f"dtensor.{name}"

        def observe() -> Any:
            return recorder.observed(full_name, None, operands, {}, run)

        outer, self._open = self._open, name
        try:
            call = recorder.calls.pseudo(full_name, "boundary")
            return recorder.log.enclose(
                call, [value], observe if recorder.observer else run, outputs
            )
        finally:
            self._open = outer
