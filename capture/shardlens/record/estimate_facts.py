"""Facts that only the estimates of time and memory need."""

from __future__ import annotations

import functools
import os
from typing import Any

import torch

from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder

_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def follow_lifetimes(patches: Patches, recorder: Recorder) -> None:
    """The first step has no gradients to free, and a stream's claim on a tensor is no op."""

    def zero_grad(original: Function, owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        frees = args[0] if args else kwargs.get("set_to_none", True)
        if frees and _is_recording(recorder):
            recorder.writer.fact("gradients_freed")
        return original(owner, *args, **kwargs)

    def record_stream(tensor: torch.Tensor, stream: int) -> None:
        if _is_recording(recorder):
            storage = recorder.values.of(tensor).storage.id
            recorder.writer.fact("record_stream", storage=storage, stream=stream)

    patches.wrap("torch.optim:Optimizer.zero_grad", zero_grad)
    patches.wrap("torch.nn:Module.zero_grad", zero_grad)
    patches.set_own(recorder.simulation.gpu.streams, "on_record", record_stream)


def mark_as_compiled(recorder: Recorder, function: Function) -> Function:
    """Returns a function that also tells which ops the script's compiler would have seen."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _is_recording(recorder):
            return function(*args, **kwargs)
        first = recorder.writer.ops
        result = function(*args, **kwargs)
        recorder.writer.fact("compiled", first=first)
        return result

    return call


def report_cuda_settings(recorder: Recorder) -> None:
    recorder.writer.fact(
        "cuda_settings",
        tf32_matmul=torch.backends.cuda.matmul.fp32_precision == "tf32",
        tf32_convolution=torch.backends.cudnn.conv.fp32_precision == "tf32",
        allocator=next(filter(None, map(os.environ.get, _ALLOCATOR_VARIABLES)), ""),
    )


def _is_recording(recorder: Recorder) -> bool:
    return not torch.compiler.is_dynamo_compiling() and recorder.is_live()
