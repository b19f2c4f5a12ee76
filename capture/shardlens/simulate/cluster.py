"""Assembles the simulated cluster."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import dataloader

from shardlens.request import Request
from shardlens.simulate.cuda_api import install_cuda_api
from shardlens.simulate.cuda_kernels import behave_like_cuda
from shardlens.simulate.devices import CPU, Devices
from shardlens.simulate.patches import Patches
from shardlens.simulate.process_groups import install_process_groups
from shardlens.simulate.script import local_world_size
from shardlens.simulate.steps import Steps
from shardlens.simulate.user_code import UserCode


class Cluster:
    """One rank's surroundings. Creating it patches torch, so a process can hold only one."""

    def __init__(self, request: Request, device: str = "cpu") -> None:
        """`device` takes the place of the script's GPUs."""
        self.request = request
        self.patches = Patches()
        self.code = UserCode(request)
        self.steps = Steps(request.steps)
        gpus = local_world_size(request)
        self._emulates_cuda = torch.device(device) == CPU
        self.devices = Devices(request.rank % gpus, torch.device(device), self._on_cuda)
        self.devices.install(self.patches, self.code)
        if self._emulates_cuda:
            install_cuda_api(self.patches, self.devices, gpus)
        install_process_groups(self.patches, request, self.devices)
        self.patches.set(dataloader.DataLoader, "_get_iterator", _load_in_this_process)

    def _on_cuda(self) -> None:
        if self._emulates_cuda:
            behave_like_cuda(self.patches)


def _load_in_this_process(loader: Any) -> Any:
    """Workers would take longer to start than the few batches of a run take to load."""
    loader.num_workers, loader.timeout, loader.pin_memory = 0, 0, False
    loader.persistent_workers = False
    return dataloader._SingleProcessDataLoaderIter(loader)
