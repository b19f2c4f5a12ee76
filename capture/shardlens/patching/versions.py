"""The running torch's version."""

from __future__ import annotations

import re

import torch

TORCH_VERSION = tuple(map(int, re.findall(r"\d+", torch.__version__)[:2]))
