"""Carries Python objects, with tensors by value, between the processes of a validation."""

from __future__ import annotations

import ctypes
import io
import pickle
from multiprocessing.connection import Connection
from typing import Any

import torch


class Channel:
    """Tensors arrive contiguous and on the CPU. A closed end raises `EOFError` or `OSError`."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def send(self, message: Any) -> None:
        """The tensors' bytes follow the pickle, which would copy them several times."""
        stream, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
        _Pickler(stream, protocol=5, buffer_callback=buffers.append).dump(message)
        self.connection.send((stream.getvalue(), [buffer.raw().nbytes for buffer in buffers]))
        with io.BufferedWriter(self._file("w")) as file:
            file.writelines(buffers)

    def receive(self) -> Any:
        pickled, sizes = self.connection.recv()
        buffers, file = [bytearray(size) for size in sizes], self._file("r")
        for buffer in buffers:
            rest = memoryview(buffer)
            while rest:
                if not (count := file.readinto(rest)):
                    raise EOFError
                rest = rest[count:]
        return pickle.loads(pickled, buffers=buffers)

    def _file(self, mode: str) -> io.FileIO:
        return io.FileIO(self.connection.fileno(), mode, closefd=False)


def bytes_of(tensor: torch.Tensor) -> pickle.PickleBuffer:
    """The elements in order, without a copy where possible. NumPy may be absent, and lacks bf16."""
    with torch._C._DisableTorchDispatch():
        plain = tensor.detach().resolve_conj().resolve_neg().cpu().contiguous()
    memory = (ctypes.c_char * plain.nbytes).from_address(plain.data_ptr())
    memory.owner = plain
    return pickle.PickleBuffer(memory)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        data = bytes_of(value) if value.numel() else None
        return _rebuild, (data, value.dtype, tuple(value.shape))


def _rebuild(data: bytearray | None, dtype: torch.dtype, shape: tuple[int, ...]) -> torch.Tensor:
    if data is None:
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(data, dtype=dtype).view(shape)
