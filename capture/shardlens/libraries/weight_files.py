"""Reads and writes files of weights without moving the numbers of their large tensors."""

from __future__ import annotations

import json
import math
import os
import sys
import zipfile
from types import ModuleType
from typing import Any

import torch

from shardlens.cuda.devices import Devices
from shardlens.patching.patches import Function, Patches
from shardlens.patching.undeclared import Imports
from shardlens.tensors.shape_only import Arena, Layout, is_large

_MAPPED_FROM_BYTES = 1 << 26
_FLOATS = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
}
_FLOAT_NAMES = {dtype: name for name, dtype in _FLOATS.items()}


def place_loaded_weights(patches: Patches, imports: Imports, devices: Devices) -> None:
    """safetensors puts tensors on their device in native code."""

    def open_file(
        original: Function, /, filename: Any, framework: str, device: Any = "cpu", **kw: Any
    ) -> Any:
        return original(filename, framework, str(devices.map_index(device or "cpu")), **kw)

    imports.after("safetensors", lambda module: patches.wrap(module, "safe_open", open_file))


def install_weight_files(patches: Patches, imports: Imports, arena: Arena) -> None:
    def rebuild(original: Function, /, *args: Any, **kwargs: Any) -> torch.Tensor:
        with torch._C._DisableTorchDispatch():
            tensor = original(*args, **kwargs)
            is_weights = tensor.is_floating_point() and is_large(tensor.dtype, tensor.numel())
            return arena.tensor(Layout.of(tensor)) if is_weights and not tensor.is_meta else tensor

    def load(original: Function, /, f: Any, *args: Any, **kwargs: Any) -> Any:
        is_path = isinstance(f, str | os.PathLike) and os.path.isfile(f)
        if not (is_path and os.path.getsize(f) >= _MAPPED_FROM_BYTES and zipfile.is_zipfile(f)):
            return original(f, *args, **kwargs)
        with Patches() as dropping_numbers:
            dropping_numbers.wrap(torch._utils, "_rebuild_tensor", rebuild)
            return original(f, *args, **kwargs | {"mmap": True})

    def open_file(
        original: Function, /, filename: Any, framework: str, *args: Any, **kw: Any
    ) -> Any:
        file = original(filename, framework, *args, **kw)
        return _Safetensors(file, arena) if framework in ("pt", "torch", "pytorch") else file

    def save_file(original: Function, /, tensors: Any, filename: Any, metadata: Any = None) -> None:
        holes = {
            name: tensor
            for name, tensor in tensors.items()
            if type(tensor) in (torch.Tensor, torch.nn.Parameter)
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

    def adapt(safetensors: ModuleType) -> None:
        patches.wrap(safetensors, "safe_open", open_file)
        # transformers would convert the weights in threads, which are not simulated.
        os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"

    patches.wrap(torch, "load", load)
    imports.after("safetensors", adapt)
    imports.after("safetensors.torch", lambda module: patches.wrap(module, "save_file", save_file))


class _Safetensors:
    """An open file."""

    def __init__(self, file: Any, arena: Arena) -> None:
        self._file = file
        self._arena = arena

    def __enter__(self) -> _Safetensors:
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
            if dtype and is_large(dtype, math.prod(shape)):
                return self._arena.tensor(Layout.of(torch.empty(shape, dtype=dtype, device="meta")))
            # The tensor would be a view of the whole file, and count as that much memory.
            return self._file.get_tensor(name).clone()

    def get_tensors(self) -> dict[str, torch.Tensor]:
        names = self._file.keys()
        return {name: self.get_tensor(name) for name in names}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name, self._file.get_slice(name))


class _Slice:
    def __init__(self, file: _Safetensors, name: str, entry: Any) -> None:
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
