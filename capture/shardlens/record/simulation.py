"""Assembles the simulated cluster."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Any

import torch
import torch.nn.attention

from shardlens import guard
from shardlens.cluster.peers import Peers
from shardlens.cluster.process_groups import install_process_groups
from shardlens.cuda.api import install_cuda_api
from shardlens.cuda.autocast import install_autocast
from shardlens.cuda.devices import CPU, Devices
from shardlens.cuda.generators import Generators
from shardlens.cuda.kernels import behave_like_cuda
from shardlens.libraries.data_loader import install_data_loading
from shardlens.libraries.trainers import stop_trainers
from shardlens.patching.patches import Patches
from shardlens.patching.undeclared import Imports
from shardlens.request import Request
from shardlens.script.launch import local_world_size
from shardlens.script.spawning import install_launchers
from shardlens.script.steps import Steps
from shardlens.script.user_code import UserCode


class Simulation:
    """One rank's surroundings. Creating it patches torch, so a process can hold only one."""

    def __init__(self, request: Request, device: str = "cpu") -> None:
        """`device` takes the place of the script's GPUs."""
        self.request = request
        self.patches = Patches()
        self.imports = Imports()
        self.code = UserCode(request)
        self.steps = Steps(request.steps)
        self.peers = Peers(request.rank, guard.run_folders())
        self.generators = Generators()
        gpus = local_world_size(request)
        self._emulates_cuda = torch.device(device) == CPU
        self.devices = Devices(request.rank % gpus, torch.device(device), self._on_cuda)
        self.devices.install(self.patches, self.code)
        if self._emulates_cuda:
            install_cuda_api(self.patches, self.devices, gpus)
            with self.patches.feature("CUDA's autocast"):
                install_autocast(self.patches, self.devices)
            # Other builds of flash attention are kernels for the same operators.
            self.patches.wrap(torch.nn.attention, "activate_flash_attention_impl", lambda *_: None)
            self.imports.after("torch.nn.attention.flex_attention", self._allow_flex_backward)
        # Made-up numbers meet no constraint, and the fast path makes nested tensors.
        torch.distributions.Distribution.set_default_validate_args(False)
        torch.backends.mha.set_fastpath_enabled(False)
        self.patches.set(torch.Tensor, "__new__", staticmethod(_new_tensor))
        install_process_groups(self.patches, request, self.devices, self.peers)
        install_launchers(self.patches, request, self.code, self.steps)
        self.imports.after("torch.fx.passes.regional_inductor", self._skip_inductor)
        stop_trainers(self.patches, self.imports, self.steps)
        with self.patches.feature("data loading without workers"):
            install_data_loading(self.patches, self.imports)

    def _on_cuda(self) -> None:
        if self._emulates_cuda:
            behave_like_cuda(self.patches)
            with self.patches.feature("DTensor's random state"):
                self.generators.install(self.patches)

    def _skip_inductor(self, module: ModuleType) -> None:
        """A script that traces its own step gets to run the graph as it is."""
        self.patches.wrap(module, "regional_inductor", lambda _, graph, *inputs: graph)

    def _allow_flex_backward(self, module: ModuleType) -> None:
        with self.patches.feature("FlexAttention"):
            self.patches.set(module, "_validate_device", lambda *_: None)


def _new_tensor(kind: type[torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A dispatch mode would give the new tensor a class before a subclass can."""
    with contextlib.nullcontext() if kind is torch.Tensor else torch._C._DisableTorchDispatch():
        return torch._C.TensorBase.__new__(kind, *args, **kwargs)
