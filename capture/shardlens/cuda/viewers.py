"""Tells which code is shown the GPU.

The script, other libraries and the parts of torch that train a model are. Tracers, torch's own
`cuda` package and whatever else would reach for the driver see the CPU, and so does the worker.
When those ask for `cpu` they may mean either device, so what they create stays without a mark.
"""

from __future__ import annotations

import functools
import os
import sys
from types import FrameType

from shardlens.patching.callers import TORCH_FOLDER, WORKER_FOLDER, traced_or_calling_file


def _paths(folder: str, names: str) -> tuple[str, ...]:
    return tuple(folder + name.replace("/", os.sep) for name in names.split())


_SHOWN = _paths(
    TORCH_FOLDER,
    """__init__.py _tensor_str.py functional.py random.py amp/ distributed/ distributions/ nn/
    optim/ utils/_foreach_utils.py utils/checkpoint.py utils/data/""",
)
_HIDDEN = _paths(
    TORCH_FOLDER,
    """distributed/_symmetric_memory/ distributed/checkpoint/filesystem.py
    distributed/device_mesh.py distributed/distributed_c10d.py
    distributed/tensor/_collective_utils.py distributed/tensor/_dispatch.py
    nn/attention/ nn/modules/linear_cross_entropy nn/parallel/data_parallel.py""",
)
_GENERATED = "<eval_with_key"
# These only hand a call on.
_PASSING = frozenset(
    _paths(WORKER_FOLDER, "patching/patches.py cuda/moves.py cuda/creation.py")
    + _paths(TORCH_FOLDER, "overrides.py utils/_device.py")
)
_DISPATCHING = (
    WORKER_FOLDER,
    *_paths(
        TORCH_FOLDER,
        """_compile.py _dynamo/eval_frame.py _ops.py _tensor.py distributed/tensor/_dispatch.py
        overrides.py utils/_device.py""",
    ),
)


@functools.cache
def sees_gpu(file: str) -> bool:
    if file.startswith(TORCH_FOLDER):
        return file.startswith(_SHOWN) and not file.startswith(_HIDDEN)
    return not file.startswith((WORKER_FOLDER, _GENERATED))


def asking_frame(frame: FrameType | None = None) -> FrameType:
    """From `frame`, or the caller's caller, upwards: the first that does more than hand on."""
    frame = frame or sys._getframe(2)
    while frame.f_code.co_filename in _PASSING and frame.f_back:
        frame = frame.f_back
    return frame


def asker_sees_gpu(frame: FrameType | None = None) -> bool:
    return sees_gpu(asking_frame(frame or sys._getframe(2)).f_code.co_filename)


def author_of_op() -> FrameType:
    """The code that called the running op, or the op on DTensors that it is a part of."""
    frame = sys._getframe(1)
    while frame.f_code.co_filename.startswith(_DISPATCHING) and frame.f_back:
        frame = frame.f_back
    return frame


def is_asked_by_worker() -> bool:
    return asking_frame(sys._getframe(2)).f_code.co_filename.startswith(WORKER_FOLDER)


def is_shown_cuda(wants_cuda: bool, file: str = "") -> bool:
    """Whether the caller of `torch.cuda` finds a GPU. torch does only once the script uses one."""
    file = file or traced_or_calling_file()
    return not file.startswith(TORCH_FOLDER) or (wants_cuda and sees_gpu(file))
