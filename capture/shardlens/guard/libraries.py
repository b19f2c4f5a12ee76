"""Libraries that would pass the overlay by, mostly because their native code opens files."""

from __future__ import annotations

import functools
import os
import shutil
import sys
import tempfile
import urllib.parse
from collections.abc import Callable
from types import ModuleType
from typing import Any

from shardlens.guard.copies import COPY_LIMIT
from shardlens.guard.files import Files
from shardlens.guard.hooks import Function, redirect
from shardlens.guard.imports import Adapters
from shardlens.guard.unwatched import exists

_shape_only_tests: list[Callable[[Any], bool]] = []


def save_as_holes(is_shape_only: Callable[[Any], bool]) -> None:
    """Makes `torch.save` leave a hole in its file for each storage that `is_shape_only`."""
    _shape_only_tests.append(is_shape_only)


def install(files: Files) -> Adapters:
    def updating(path: Any) -> str:
        files.for_reading(path, "found")
        return files.for_writing(path, keep=True)

    def from_file(original: Function, /, filename: Any, *args: Any, **kwargs: Any) -> Any:
        shared = args[0] if args else kwargs.get("shared")
        return original((updating if shared else files.for_reading)(filename), *args, **kwargs)

    def adapt_torch(_: ModuleType) -> None:
        # The guard itself is imported before torch.
        from shardlens.patching.patches import Patches

        patches, writer = Patches(), "torch.serialization:_open_zipfile_writer_file"
        for target, keyword, to in (
            ("torch:_C.import_ir_module", "filename", files.for_reading),
            ("torch:_C.ScriptModule.save", "filename", files.for_writing),
            ("torch:_C.ScriptFunction.save", "filename", files.for_writing),
            ("torch:_C._autograd._ProfilerResult.save", "path", files.for_writing),
            (f"{writer}.__init__", "name", files.for_writing),
        ):
            patches.wrap(target, _mapping_argument(1, keyword, to))
        patches.wrap(f"{writer}.__enter__", lambda _, opened: _Holes(opened.file_like))
        patches.wrap("torch:UntypedStorage.from_file", from_file)
        patches.wrap("torch:from_file", from_file)

    def adapt_safetensors(module: ModuleType) -> None:
        _map_path(module, "serialize_file", 1, "filename", files.for_writing)
        _map_path(module, "safe_open", 0, "filename", files.for_reading)

    def adapt_arrow(module: ModuleType) -> None:
        def opening(original: Function, /, path: Any, mode: str = "r", *a: Any, **k: Any) -> Any:
            to = files.for_reading if mode in ("r", "rb") else updating
            return original(_if_local(to)(path), mode, *a, **k)

        def create(cls: type, /, *args: Any, **kwargs: Any) -> Any:
            return opening(functools.partial(native.__new__, cls), *args, **kwargs)

        native = module.OSFile
        vars(module)["OSFile"] = type("OSFile", (native,), {"__new__": create})
        redirect(module, "memory_map", opening)
        _map_path(module, "input_stream", 0, "source", _if_local(files.for_reading))

    def adapt_parquet(module: ModuleType) -> None:
        _map_path(module.ParquetWriter, "__init__", 1, "where", _if_local(files.for_writing))
        _map_path(module.ParquetFile, "__init__", 1, "source", _if_local(files.for_reading))
        _map_path(module, "read_table", 0, "source", _if_local(files.for_reading))

    def adapt_tokenizers(module: ModuleType) -> None:
        def save_model(original: Function, model: Any, /, folder: str, *a: Any, **k: Any) -> Any:
            with tempfile.TemporaryDirectory() as staging:
                return [shutil.copy(path, folder) for path in original(model, staging, *a, **k)]

        def each(paths: Any) -> list[str]:
            return [files.for_reading(path) for path in paths]

        _map_path(module.Tokenizer, "save", 1, "path", files.for_writing)
        _map_path(module.Tokenizer, "from_file", 0, "path", files.for_reading)
        _map_path(module.Tokenizer, "train", 1, "files", each)
        redirect(module.models.Model, "save", save_model)
        for reader in ("read_file", "from_file"):
            for model in (module.models.BPE, module.models.WordPiece, module.models.WordLevel):
                _map_path(model, reader, 0, "vocab", files.for_reading)
            _map_path(module.models.BPE, reader, 1, "merges", files.for_reading)

    def adapt_sqlite(module: ModuleType) -> None:
        def connect(original: Function, /, database: Any, *args: Any, **kwargs: Any) -> Any:
            name, query = os.fsdecode(database), ""
            if name.startswith("file:") and (kwargs.get("uri") or any(args[6:7])):
                address = urllib.parse.urlsplit(name)
                name, query = urllib.parse.unquote(address.path), address.query
            if name in ("", ":memory:") or "mode=memory" in query:
                return original(database, *args, **kwargs)
            address_of_copy = _address_of_database(files, name, query)
            if len(args) > 6:
                return original(address_of_copy, *args[:6], True, *args[7:], **kwargs)
            return original(address_of_copy, *args, **kwargs | {"uri": True})

        redirect(module, "connect", connect)

    def adapt_h5py(module: ModuleType) -> None:
        def opening(
            original: Function, file: Any, /, name: Any, mode: Any = "r", *args: Any, **kwargs: Any
        ) -> None:
            if isinstance(name, str | bytes | os.PathLike) and "://" not in os.fsdecode(name):
                if mode == "w" or (mode in ("x", "w-") and not os.path.exists(name)):
                    name = files.for_writing(name)
                elif mode == "a" or (mode == "r+" and os.path.exists(name)):
                    name = updating(name)
                else:
                    name = files.for_reading(name)
            original(file, name, mode, *args, **kwargs)

        redirect(module.File, "__init__", opening)

    def adapt_shared_memory(module: ModuleType) -> None:
        def place(name: str) -> str:
            return f"/dev/shm/{name.lstrip('/')}"

        def create(_: Function, /, path: str, flags: int, mode: int = 0o777) -> int:
            return os.open(place(path), flags, mode)

        if sys.platform == "linux":
            redirect(module, "shm_open", create)
            redirect(module, "shm_unlink", lambda _, path: os.unlink(place(path)))

    def adapt_multiprocessing(module: ModuleType) -> None:
        # A new interpreter would know nothing of the overlay.
        for process in (module.SpawnProcess, module.ForkServerProcess):
            process._Popen = staticmethod(module.ForkProcess._Popen)

    return {
        "multiprocessing.context": adapt_multiprocessing,
        "torch": adapt_torch,
        "safetensors": adapt_safetensors,
        "pyarrow": adapt_arrow,
        "pyarrow.parquet.core": adapt_parquet,
        "tokenizers": adapt_tokenizers,
        "sqlite3": adapt_sqlite,
        "sqlite3.dbapi2": adapt_sqlite,
        "h5py": adapt_h5py,
        "_posixshmem": adapt_shared_memory,
    }


def _address_of_database(files: Files, name: str, query: str) -> str:
    """SQLite writes beside a database even to read it, and keeps the latest rows in its log."""
    real = files.for_reading(name)
    if not exists(real) and ("mode=ro" in query or "mode=rw&" in f"{query}&"):
        return f"file:{urllib.parse.quote(real)}?{query}"
    if exists(real) and os.path.getsize(name) > COPY_LIMIT:
        return f"file:{urllib.parse.quote(real)}?mode=ro&immutable=1"
    path = os.path.realpath(name)
    companions = [each for each in (f"{path}-wal", f"{path}-journal") if os.path.exists(each)]
    copies = [files.for_writing(each, keep=True) for each in (path, *companions)]
    return f"file:{urllib.parse.quote(copies[0])}?{query}"


def _map_path(owner: Any, name: str, position: int, keyword: str, to: Function) -> None:
    redirect(owner, name, _mapping_argument(position, keyword, to))


def _mapping_argument(position: int, keyword: str, to: Function) -> Function:
    def mapped(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if position < len(args):
            args = (*args[:position], to(args[position]), *args[position + 1 :])
        elif keyword in kwargs:
            kwargs[keyword] = to(kwargs[keyword])
        return original(*args, **kwargs)

    return mapped


def _if_local(to: Function) -> Function:
    """For an argument that may also be an open file, a list or an address."""

    def mapped(given: Any) -> Any:
        is_path = isinstance(given, str | os.PathLike) and "://" not in str(given)
        return to(given) if is_path else given

    return mapped


class _Holes:
    """A checkpoint writer that does not fill the disk with the zeros of made-up weights."""

    def __init__(self, writer: Any) -> None:
        self._writer = writer

    def write_record(self, name: str, data: Any, size: int) -> None:
        if hasattr(data, "data_ptr") and any(
            is_shape_only(data) for is_shape_only in _shape_only_tests
        ):
            self._writer.write_record_metadata(name, size)
        else:
            self._writer.write_record(name, data, size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._writer, name)
