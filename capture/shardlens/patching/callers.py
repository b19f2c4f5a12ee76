"""Tells who called: torch, the worker, or somebody else."""

from __future__ import annotations

import os
import sys
from types import FrameType

import torch

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
WORKER_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep

_DYNAMO_VARIABLES = os.path.join(TORCH_FOLDER, "_dynamo", "variables", "")
_DYNAMO_UTILITIES = os.path.join(TORCH_FOLDER, "_dynamo", "utils.py")


def calling_frame() -> FrameType:
    """The nearest caller outside the worker."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(WORKER_FOLDER):
        frame = frame.f_back
    return frame


def calling_file() -> str:
    return calling_frame().f_code.co_filename


def called_by_torch() -> bool:
    return traced_or_calling_file().startswith(TORCH_FOLDER)


def traced_or_calling_file() -> str:
    """When Dynamo evaluates a call, the caller is the code that it traces."""
    frame = calling_frame()
    file = frame.f_code.co_filename
    translator = None
    if file.startswith(_DYNAMO_VARIABLES):
        translator = frame.f_locals.get("tx")
    elif file == _DYNAMO_UTILITIES and frame.f_code.co_name == "run_node":
        translator = getattr(frame.f_locals.get("tracer"), "current_tx", None)
    while translator:
        file = translator.f_code.co_filename
        translator = file.startswith(WORKER_FOLDER) and translator.parent
    return file
