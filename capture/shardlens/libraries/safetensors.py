"""Loads safetensors onto the simulated GPU, and leaves out the numbers of large tensors."""

from __future__ import annotations

import json
import math
import os
import sys
from typing import Any

import torch

from shardlens.cuda.devices import Devices
from shardlens.cuda.marks import Mark, set_mark
from shardlens.patching.imports import after_import
from shardlens.patching.patches import Function, Patches
from shardlens.tensors.operators import PLAIN_TENSORS
from shardlens.tensors.shape_only import Arena, Layout, is_large

_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_FLOAT_NAMES = {dtype: name for name, dtype in _FLOATS.items()}


def place_tensors(patches: Patches, devices: Devices) -> None:
    """The library puts tensors on their device in native code."""

    def open_file(
        original: Function, /, filename: Any, framework: str, device: Any = "cpu", **kw: Any
    ) -> Any:
        device = "cpu" if device is None else device
        file = original(filename, framework, str(devices.really(device)), **kw)
        is_marked = devices.is_simulated and framework in ("pt", "torch", "pytorch")
        return _File(file, devices.mark_for(device)) if is_marked else file

    patches.wrap("safetensors:safe_open", open_file)


def leave_out_numbers(patches: Patches, arena: Arena) -> None:
    """After `place_tensors`."""

    def open_file(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        file = original(*args, **kwargs)
        if isinstance(file, _File):
            file.arena = arena
        return file

    def save_file(original: Function, /, tensors: Any, filename: Any, metadata: Any = None) -> None:
        holes = {
            name: tensor
            for name, tensor in tensors.items()
            if type(tensor) in PLAIN_TENSORS
            and tensor.dtype in _FLOAT_NAMES
            and arena.holds(tensor.untyped_storage())
        }
        real = {name: tensor for name, tensor in tensors.items() if name not in holes}
        if holes:
            _write_with_holes(
                filename, sys.modules["safetensors.torch"].save(real, metadata), holes
            )
        else:
            original(tensors, filename, metadata)

    patches.wrap("safetensors:safe_open", open_file)
    patches.wrap("safetensors.torch:save_file", save_file)
    # transformers would convert the weights in threads, which are not simulated.
    after_import("safetensors", lambda _: os.environ.update(HF_DEACTIVATE_ASYNC_LOAD="1"))


class _File:
    """An open file."""

    def __init__(self, file: Any, device: Mark | None) -> None:
        self._file = file
        self._device = device
        self.arena: Arena | None = None
        """With it, large tensors are shape-only."""

    def __enter__(self) -> _File:
        self._file.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._file.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        entry = self._file.get_slice(name)
        shape, dtype = entry.get_shape(), _FLOATS.get(entry.get_dtype())
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            if self.arena and dtype and is_large(dtype, math.prod(shape)):
                layout = Layout.of(torch.empty(shape, dtype=dtype, device="meta"))
                tensor = self.arena.tensor(layout)
            else:
                # The tensor would be a view of the whole file, and count as that much memory.
                tensor = self._file.get_tensor(name).clone()
        set_mark(tensor, self._device)
        return tensor

    def get_tensors(self) -> dict[str, torch.Tensor]:
        names = self._file.keys()
        return {name: self.get_tensor(name) for name in names}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name, self._file.get_slice(name))


class _Slice:
    def __init__(self, file: _File, name: str, entry: Any) -> None:
        self._file = file
        self._name = name
        self.get_shape = entry.get_shape
        self.get_dtype = entry.get_dtype

    def __getitem__(self, index: Any) -> torch.Tensor:
        part = self._file.get_tensor(self._name)[index]
        return part.clone(memory_format=torch.contiguous_format)


def _write_with_holes(filename: Any, real: bytes, holes: dict[str, torch.Tensor]) -> None:
    """Appends entries to a safetensors file: the header's length, a JSON header, and the data."""
    data_start = 8 + int.from_bytes(real[:8], "little")
    header, size = json.loads(real[8:data_start]), len(real) - data_start
    for name, tensor in holes.items():
        offsets = [size, size := size + tensor.nbytes]
        header[name] = {
            "dtype": _FLOAT_NAMES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": offsets,
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text + real[data_start:])
        file.truncate(8 + len(text) + size)
