"""What the script has asked of CUDA, and how its devices map to the one that is really in use."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from shardlens.cuda.marks import (
    ATTRIBUTE,
    HOST,
    PINNED,
    Mark,
    gpu,
    is_gpu,
    is_host,
    mark_of,
    mark_storage,
    set_mark,
)
from shardlens.cuda.viewers import asker_sees_gpu
from shardlens.patching.patches import Function

CPU = torch.device("cpu")

# torch's C++ takes `cpu:N` for the CPU and hands it on unchanged, so a mark can travel to the
# dispatch mode in the index, where `cuda` would touch the driver on the way.
_FIRST_GPU_INDEX, _PINNED_INDEX, _HOST_INDEX = 64, 126, 127


class Devices:
    """Without a GPU, a tensor's device is the mark of its storage (`marks.py`).

    With CUDA's initialisation out of the way, a factory's `device` reaches the dispatch mode,
    which calls `rewrite`. `moves.py` and `creation.py` patch what touches the driver before that.
    """

    def __init__(
        self, local_rank: Callable[[], int], target: torch.device, on_cuda: Callable[[], None]
    ) -> None:
        """`target` takes the place of every GPU; `on_cuda` runs when one is first asked for."""
        self.target = target
        self.is_simulated = target.type == "cpu"
        self.wants_cuda = False
        self.has_gpu_tensors = False
        self.has_chosen = False
        """The script has set its device. Until then `current` is taken to be the rank's own."""
        self.stream = 0
        """The current stream. 0 is the default one."""
        self.of_constants: Mark | None = HOST
        """Where a tensor goes that is made from Python's numbers just now."""
        self._local_rank = local_rank
        self._on_cuda = on_cuda

    @functools.cached_property
    def current(self) -> int:
        return self._local_rank()

    def ask_for_cuda(self) -> None:
        if not self.wants_cuda:
            self.wants_cuda = True
            self._on_cuda()

    def choose(self, device: Any) -> None:
        """As `torch.cuda.set_device`, for which a negative number means nothing."""
        self.ask_for_cuda()
        if type(device) is not int or device >= 0:
            self.current, self.has_chosen = self.index_of(device), True

    def index_of(self, device: Any) -> int:
        """Of any spelling of a GPU that `torch.cuda` takes."""
        if isinstance(device, str):
            device = torch.device(device)
        if isinstance(device, torch.device) and device.type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        index = device if isinstance(device, int) else getattr(device, "index", None)
        return self.current if index is None else index

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        """Also true where it cannot be known, if the script uses CUDA."""
        if not self.is_simulated:
            return tensor.is_cuda
        return self.wants_cuda and not tensor.is_meta and not is_host(mark_of(tensor))

    def is_host_memory(self, storage: torch.UntypedStorage) -> bool:
        """Of a storage that the run sees for the first time. Without CUDA, it gets that mark."""
        if not self.is_simulated:
            return storage.device.type != "cuda"
        if not self.wants_cuda:
            mark_storage(storage, HOST)
        return is_host(self.presumed(getattr(storage, ATTRIBUTE, None)))

    def presumed(self, mark: Mark | None) -> Mark:
        """What is unknown is on the GPU, once anything is."""
        return mark or (gpu(self.current) if self.has_gpu_tensors else HOST)

    def map(self, value: Any) -> Any:
        """Returns the GPU in use, with its index, for a spelling of one; anything else as it is."""
        if isinstance(value, torch.device):
            is_cuda = value.type == "cuda"
        else:
            is_cuda = isinstance(value, str) and value.partition(":")[0] == "cuda"
        if not is_cuda:
            return value
        self.ask_for_cuda()
        return gpu(self.index_of(value)) if self.is_simulated else self.target

    def map_index(self, value: Any) -> Any:
        """As `map`, where a bare number means a GPU too."""
        return self.map(f"cuda:{value}" if type(value) is int else value)

    def mark_for(self, value: Any) -> Mark | None:
        """The mark of a tensor that is put on this device. None for `meta` and the like."""
        device = self.map_index(value)
        if isinstance(device, str):
            device = torch.device(device)
        if not isinstance(device, torch.device):
            return None
        if device.type == "cuda":
            self.has_gpu_tensors = True
            return device
        index = device.index or 0
        if device.type != "cpu":
            return None
        if _FIRST_GPU_INDEX <= index < _PINNED_INDEX:
            return self.mark_for(index - _FIRST_GPU_INDEX)
        return PINNED if index == _PINNED_INDEX else HOST

    def really(self, value: Any) -> Any:
        """The device to give torch where no mark is needed, as for a traced tensor."""
        if type(value) is int or str(value).partition(":")[0] == "cuda":
            self.ask_for_cuda()
            return self.target
        return CPU if is_disguised(value) else value

    def rewrite(self, kwargs: dict[str, Any], caller: FrameType | None = None) -> Mark | None:
        """Changes an operator's keyword arguments in place. Returns the device that they named.

        Python's bindings always pass `pin_memory`, and no `layout` unless they were given one.
        torch's C++ passes the layout and the device of another tensor, which may be on either.
        """
        device, asked = kwargs.get("device"), None
        if not self.is_simulated:
            if device is not None:
                kwargs["device"] = self.really(device)
            return None
        if device is not None:
            is_named = device.type == "cuda" or is_disguised(device)
            if not is_named and caller and device.type == "cpu" and asker_sees_gpu(caller):
                by_python = "pin_memory" in kwargs and "layout" not in kwargs
                is_named = by_python or not self.has_gpu_tensors
            if is_named:
                asked, kwargs["device"] = self.mark_for(device), CPU
        if kwargs.get("pin_memory"):
            if is_gpu(asked):
                raise RuntimeError("Only dense CPU tensors can be pinned")
            asked, kwargs["pin_memory"] = PINNED, False
        return asked

    def rewriting(self) -> TorchFunctionMode:
        """For code that runs outside the run's dispatch mode."""
        return _RewritingMode(self)


def disguised(mark: Mark) -> torch.device:
    """The CPU device that stands for a mark."""
    if is_host(mark):
        return torch.device("cpu", _PINNED_INDEX if mark is PINNED else _HOST_INDEX)
    return torch.device("cpu", _FIRST_GPU_INDEX + mark.index % (_PINNED_INDEX - _FIRST_GPU_INDEX))


def is_disguised(device: Any) -> bool:
    is_cpu = isinstance(device, torch.device) and device.type == "cpu"
    return is_cpu and (device.index or 0) >= _FIRST_GPU_INDEX


class _RewritingMode(TorchFunctionMode):
    def __init__(self, devices: Devices) -> None:
        super().__init__()
        self._devices = devices

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if not kwargs:
            return function(*args)
        if kwargs.get("device") is not None:
            kwargs["device"] = torch.device(self._devices.map_index(kwargs["device"]))
        device, asked = kwargs.get("device"), None
        # A move that has been disguised must stay one.
        if not is_disguised(device):
            asked = self._devices.rewrite(kwargs)
        if asked is None and device == CPU and asker_sees_gpu(sys._getframe(1)):
            asked = HOST
        result = function(*args, **kwargs)
        if isinstance(result, torch.Tensor):
            set_mark(result, asked)
        return result
