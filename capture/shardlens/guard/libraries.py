"""Libraries that would pass the overlay by, mostly because their native code opens files."""

from __future__ import annotations

import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shardlens.guard.files import Files
from shardlens.guard.first_rank import FirstRank
from shardlens.guard.hooks import Function, redirect
from shardlens.guard.imports import Adapters

_hollow_tests: list[Callable[[Any], bool]] = []


def save_as_holes(is_hollow: Callable[[Any], bool]) -> None:
    """Makes `torch.save` leave a hole in its file for each storage that `is_hollow`."""
    _hollow_tests.append(is_hollow)


def install(files: Files, first_rank: FirstRank) -> Adapters:
    def updating(path: Any) -> str:
        files.for_reading(path, "found")
        return files.for_writing(path, keep=True)

    def barrier(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        first_rank.pass_barrier()
        return original(*args, **kwargs)

    def adapt_torch(torch: ModuleType) -> None:
        _map_path(torch._C, "import_ir_module", 1, "filename", files.for_reading)
        _map_path(torch._C.ScriptModule, "save", 1, "filename", files.for_writing)
        _map_path(torch._C.ScriptFunction, "save", 1, "filename", files.for_writing)
        profile = getattr(torch._C._autograd, "_ProfilerResult", None)
        _map_path(profile, "save", 1, "path", files.for_writing)

        def from_file(original: Function, /, filename: Any, *args: Any, **kwargs: Any) -> Any:
            shared = args[0] if args else kwargs.get("shared")
            return original((updating if shared else files.for_reading)(filename), *args, **kwargs)

        redirect(torch.UntypedStorage, "from_file", from_file)
        redirect(torch, "from_file", from_file)

    def adapt_serialization(module: ModuleType) -> None:
        _map_path(module._open_zipfile_writer_file, "__init__", 1, "name", files.for_writing)
        redirect(module._open_zipfile_writer_file, "__enter__", lambda _, it: _Holes(it.file_like))

    def adapt_safetensors(module: ModuleType) -> None:
        _map_path(module, "serialize_file", 1, "filename", files.for_writing)
        _map_path(module, "safe_open", 0, "filename", files.for_reading)

    def adapt_arrow(module: ModuleType) -> None:
        def memory_map(original: Function, /, path: Any, mode: str = "r") -> Any:
            return original((files.for_reading if mode in ("r", "rb") else updating)(path), mode)

        def source(given: Any) -> Any:
            return files.for_reading(given) if isinstance(given, str | os.PathLike) else given

        redirect(module, "memory_map", memory_map)
        _map_path(module, "input_stream", 0, "source", source)

    def adapt_sqlite(module: ModuleType) -> None:
        def database(name: Any) -> Any:
            special = os.fsdecode(name).startswith(("file:", ":memory:")) or not name
            return name if special else updating(name)

        _map_path(module, "connect", 0, "database", database)

    def adapt_multiprocessing(module: ModuleType) -> None:
        # A new interpreter would know nothing of the overlay.
        for process in (module.SpawnProcess, module.ForkServerProcess):
            process._Popen = staticmethod(module.ForkProcess._Popen)

    return {
        "multiprocessing.context": adapt_multiprocessing,
        "torch": adapt_torch,
        "torch.serialization": adapt_serialization,
        "torch.distributed": lambda module: redirect(module, "barrier", barrier),
        "safetensors": adapt_safetensors,
        "pyarrow": adapt_arrow,
        "sqlite3": adapt_sqlite,
        "sqlite3.dbapi2": adapt_sqlite,
    }


def _map_path(owner: Any, name: str, position: int, keyword: str, to: Function) -> None:
    def mapped(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if position < len(args):
            args = (*args[:position], to(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = to(kwargs[keyword])
        return original(*args, **kwargs)

    redirect(owner, name, mapped)


class _Holes:
    """A checkpoint writer that does not fill the disk with the zeros of made-up weights."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def write_record(self, name: str, data: Any, size: int) -> None:
        if hasattr(data, "data_ptr") and any(is_hollow(data) for is_hollow in _hollow_tests):
            self._writer.write_record_metadata(name, size)
        else:
            self._writer.write_record(name, data, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)
