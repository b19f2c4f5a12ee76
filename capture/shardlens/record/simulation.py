"""Assembles the simulated cluster."""

from __future__ import annotations

import contextlib
from multiprocessing.connection import Connection
from typing import Any

import torch

from shardlens import guard
from shardlens.cluster.backends import Backends
from shardlens.cluster.link import Link, LoneLink, RemoteLink
from shardlens.cluster.objects import Objects
from shardlens.cluster.peers import Peers
from shardlens.cluster.process_groups import ProcessGroups
from shardlens.cuda.gpu import Gpu
from shardlens.libraries import hub_kernels, lightning, transformers
from shardlens.libraries.data_loader import install_data_loading
from shardlens.patching.patches import Patches
from shardlens.request import Request
from shardlens.script.compiler import run_regions_eagerly
from shardlens.script.spawning import install_launchers
from shardlens.script.steps import Steps
from shardlens.script.user_code import UserCode
from shardlens.tensors.shape_only import Arena


class Simulation:
    """One rank's surroundings. Creating it patches torch, so a process can hold only one."""

    def __init__(self, request: Request, device: str = "cpu") -> None:
        """`device` takes the place of the script's GPUs."""
        self.request = request
        self.patches = Patches()
        self.code = UserCode(request)
        self.steps = Steps(request.steps)
        self.peers = Peers(self.rank, request.ranks or [request.rank], _link_of(request))
        self.arena = Arena()
        self.gpu = Gpu(self.patches, request, self.rank, torch.device(device), self.arena)
        self.devices = self.gpu.devices
        # Made-up numbers meet no constraint, and the fast path makes nested tensors.
        torch.distributions.Distribution.set_default_validate_args(False)
        torch.backends.mha.set_fastpath_enabled(False)
        self.patches.set("torch:Tensor.__new__", staticmethod(_new_tensor))
        self.gpu.creation.place_legacy_tensors(self.patches)
        self.backends = Backends(self.devices)
        self.objects = Objects(self.peers, self.backends)
        groups = ProcessGroups(self.peers, self.backends, self.devices, request.world_size)
        groups.install(self.patches, request.local_world_size)
        install_launchers(self.patches, request, self.rank, self.code, self.steps)
        run_regions_eagerly(self.patches)
        transformers.stop_trainer(self.patches, self.steps)
        lightning.stop_trainer(self.patches, self.steps)
        hub_kernels.keep_plain_layers(self.patches)
        install_data_loading(self.patches)

    def rank(self) -> int:
        """Until it is asked for, the process may stand for all ranks, and `request` may change."""
        guard.diverge()
        return self.request.rank


def _link_of(request: Request) -> Link:
    if request.matcher is None:
        return LoneLink(request.rank, request.world_size)
    return RemoteLink(Connection(request.matcher))


def _new_tensor(kind: type[torch.Tensor], /, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A dispatch mode would give the new tensor a class before a subclass can."""
    with contextlib.nullcontext() if kind is torch.Tensor else torch._C._DisableTorchDispatch():
        return torch._C.TensorBase.__new__(kind, *args, **kwargs)
