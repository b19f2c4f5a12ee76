"""Asks the driver for the number of GPUs once in a process."""

import functools

from shardlens.patching.patches import Patches


def remember_gpu_count() -> None:
    """torch asks for each random DTensor and each traced frame, and searches for NVML each time."""
    Patches().replace("torch.cuda:_raw_device_count_nvml", functools.cache)
