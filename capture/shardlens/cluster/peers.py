"""What this rank can know of the others. Rank 0 runs first, and leaves what it sent behind."""

from __future__ import annotations

import io
import os
import pickle
import posix
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
import torch.distributed as dist

from shardlens.tensors.shape_only import is_large

Key = tuple[Hashable, ...]


class Peers:
    """Messages are pickles, known by a key that the sender and the receiver can both work out."""

    def __init__(self, rank: int, folders: tuple[str, str | None] | None) -> None:
        """`folders` are this run's scratch folder and that of rank 0's run."""
        self.rank = rank
        self.guessed_values = False
        """The script got a copy of some other object in place of a rank's own."""
        self.guessed_sizes = False
        """Such a guess decides the shapes of tensors."""
        self.missed = ""
        """The first function that had nothing to hand to the script."""
        self.on_exchange: Callable[[str, str, dist.ProcessGroup, int], None] = lambda *_: None
        """Gets the name, kind, group and peer of each collective on Python objects."""
        self._folder = folders and folders[0 if rank == 0 else 1]
        self._counts: Counter[Key] = Counter()

    def number(self, *key: Hashable) -> Key:
        """Extends a key by how often it has been used."""
        self._counts[key] += 1
        return (*key, self._counts[key])

    def leave(self, key: Key, message: bytes) -> None:
        if self.rank == 0 and self._folder:
            descriptor = posix.open(self._path(key), os.O_WRONLY | os.O_CREAT, 0o600)
            with io.FileIO(descriptor, "w") as file:
                file.write(message)

    def collect(self, key: Key) -> bytes | None:
        """What rank 0 left under the key."""
        if not self._folder or not posix.access(self._path(key), os.R_OK):
            return None
        with io.FileIO(posix.open(self._path(key), os.O_RDONLY)) as file:
            return file.readall()

    def _path(self, key: Key) -> str:
        """Used through `posix`: the guard would report these files as the script's inputs."""
        return f"{self._folder}/sent-{'-'.join(map(str, key))}"


def pack(value: Any) -> bytes:
    """Pickles as torch's collectives would, but without the zeros of large tensors."""
    buffer = io.BytesIO()
    with torch._C._DisableTorchDispatch():
        _Pickler(buffer).dump(value)
    return buffer.getvalue()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.is_meta:
            return NotImplemented
        if is_large(value.dtype, value.untyped_storage().nbytes() // value.element_size()):
            return _empty, (tuple(value.shape), value.dtype)
        return NotImplemented


def _empty(shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype)
