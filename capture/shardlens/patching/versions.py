"""The running torch's version, and settings that only some versions have."""

from __future__ import annotations

import contextlib
import re
from typing import Any

import torch

TORCH_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))


def keeping_record_functions() -> contextlib.AbstractContextManager[Any]:
    """Dynamo drops `record_function` blocks unless it is told not to, which 2.10 cannot be."""
    config = torch._dynamo.config
    if hasattr(config, "capture_profiler_record_function"):
        return config.patch(capture_profiler_record_function=True)
    return contextlib.nullcontext()
