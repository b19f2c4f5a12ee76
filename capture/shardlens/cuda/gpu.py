"""Assembles the GPU: the simulated one, or the mapping to a real one."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from shardlens.cuda.api import install_cuda_api
from shardlens.cuda.autocast import Autocast
from shardlens.cuda.creation import Creation
from shardlens.cuda.devices import Devices
from shardlens.cuda.generators import Generators
from shardlens.cuda.kernels import behave_like_cuda
from shardlens.cuda.marks import Mark, mark_of
from shardlens.cuda.moves import Moves
from shardlens.cuda.parallel_wrappers import place_parallel_wrappers
from shardlens.cuda.propagation import Propagation
from shardlens.cuda.questions import answer_questions
from shardlens.cuda.streams import Streams
from shardlens.patching.patches import Patches
from shardlens.request import Request
from shardlens.tensors.shape_only import Arena


class Gpu:
    def __init__(
        self,
        patches: Patches,
        request: Request,
        rank: Callable[[], int],
        target: torch.device,
        arena: Arena,
    ) -> None:
        """`target` takes the place of each of the host's GPUs."""
        gpus = request.local_world_size
        self._patches = patches
        self._capability = request.gpu_capability
        self.devices = devices = Devices(lambda: rank() % gpus, target, self._on_cuda)
        self.streams = Streams(devices)
        self.generators = Generators(devices, gpus, rank)
        self.propagation = Propagation(devices, refuses=request.job not in ("dynamo", "export"))
        moves = Moves(devices, arena)
        moves.install(patches)
        self.creation = Creation(devices, moves)
        self.creation.install(patches)
        place_parallel_wrappers(patches, devices)
        if devices.is_simulated:
            answer_questions(patches, devices)
            self.streams.install(patches)
            self.generators.install(patches)
            install_cuda_api(patches, devices, self.streams, self.generators, request)
            Autocast(devices).install(patches)
            # Other builds of flash attention are kernels for the same operators.
            patches.set("torch.nn.attention:activate_flash_attention_impl", _do_nothing)
            patches.set("torch.nn.attention.flex_attention:_validate_device", _do_nothing)

    def drawing(
        self, tensors: list[torch.Tensor], kwargs: dict[str, Any], asked: Mark | None
    ) -> AbstractContextManager[None]:
        """Lets a random op draw from the generator of its device."""
        device = asked or (mark_of(tensors[0]) if tensors else None)
        generator = kwargs.get("generator")
        mismatch = self.generators.mismatch(device, generator)
        if mismatch and self.propagation.may_refuse():
            raise RuntimeError(mismatch)
        return self.generators.drawing(device, generator)

    def _on_cuda(self) -> None:
        if self.devices.is_simulated:
            behave_like_cuda(self._patches, self._capability)
            self.generators.install_for_dtensor(self._patches)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass
