"""Assembles the simulated cluster."""

from __future__ import annotations

import contextlib
from typing import Any

import torch

from shardlens import guard
from shardlens.cluster.peers import Peers
from shardlens.cluster.process_groups import install_process_groups
from shardlens.cuda.api import install_cuda_api
from shardlens.cuda.autocast import install_autocast
from shardlens.cuda.devices import CPU, Devices
from shardlens.cuda.generators import Generators
from shardlens.cuda.kernels import behave_like_cuda
from shardlens.libraries import lightning, transformers
from shardlens.libraries.data_loader import install_data_loading
from shardlens.patching.patches import Patches
from shardlens.patching.undeclared import Imports
from shardlens.request import Request
from shardlens.script.compiler import run_regions_eagerly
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
            install_autocast(self.patches, self.devices)
            # Other builds of flash attention are kernels for the same operators.
            self.patches.set("torch.nn.attention:activate_flash_attention_impl", _do_nothing)
            self.patches.set("torch.nn.attention.flex_attention:_validate_device", _do_nothing)
        # Made-up numbers meet no constraint, and the fast path makes nested tensors.
        torch.distributions.Distribution.set_default_validate_args(False)
        torch.backends.mha.set_fastpath_enabled(False)
        self.patches.set("torch:Tensor.__new__", staticmethod(_new_tensor))
        install_process_groups(self.patches, request, self.devices, self.peers)
        install_launchers(self.patches, request, self.code, self.steps)
        run_regions_eagerly(self.patches)
        transformers.stop_trainer(self.patches, self.steps)
        lightning.stop_trainer(self.patches, self.steps)
        install_data_loading(self.patches, self.imports)

    def _on_cuda(self) -> None:
        if self._emulates_cuda:
            behave_like_cuda(self.patches)
            self.generators.install(self.patches)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


def _new_tensor(kind: type[torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A dispatch mode would give the new tensor a class before a subclass can."""
    with contextlib.nullcontext() if kind is torch.Tensor else torch._C._DisableTorchDispatch():
        return torch._C.TensorBase.__new__(kind, *args, **kwargs)
