"""Asks NVIDIA's libraries each question once."""

import functools
import os

from shardlens.cuda.attention_choice import cudnn_version
from shardlens.patching.patches import Patches


def remember_gpu_count() -> None:
    """torch asks for each random DTensor and each traced frame, and searches for NVML each time."""
    Patches().replace("torch.cuda:_raw_device_count_nvml", functools.cache)


def remember_cudnn_version() -> None:
    """It loads a library, which a worker whose forks may use a GPU leaves to them."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        cudnn_version()
