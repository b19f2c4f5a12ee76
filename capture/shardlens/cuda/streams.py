"""Streams and events. Work runs at once, so they only keep track of what was asked for."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from shardlens.cuda.devices import Devices
from shardlens.cuda.marks import gpu
from shardlens.cuda.viewers import is_shown_cuda
from shardlens.patching.patches import Patches

HOST_WAITS = ALL_STREAMS = -1


class Streams:
    """A process has one, which its streams and events find as `Stream.owner`."""

    def __init__(self, devices: Devices) -> None:
        self.devices = devices
        self.count_ops: Callable[[], int] = int
        self.on_wait: Callable[[int, int, int], None] = lambda waiter, stream, until: None
        """Gets who waits, for which stream, and for its ops before which."""
        self.on_record: Callable[[torch.Tensor, int], None] = lambda tensor, stream: None
        self.ids = itertools.count()
        Stream.owner = self
        self.current = self.default = Stream()

    def install(self, patches: Patches) -> None:
        patches.set("torch.cuda:Stream", Stream)
        patches.set("torch.cuda:ExternalStream", ExternalStream)
        patches.set("torch.cuda:Event", Event)
        # Dynamo would put a function of this name into its graph, and look for a real stream.
        patches.set("torch.cuda:stream", StreamContext)
        # Dynamo would look for a real stream in an instance of the class that has this name.
        patches.set("torch.cuda:StreamContext", type("StreamContext", (StreamContext,), {}))
        patches.replace("torch:Stream", lambda real: _either(real, Stream, self.devices))
        patches.replace("torch:Event", lambda real: _either(real, Event, self.devices))
        patches.set(
            "torch:Tensor.record_stream", lambda tensor, s: self.on_record(tensor, s.stream_id)
        )

    def switch(self, stream: Stream | None) -> None:
        if isinstance(stream, Stream):
            self.current, self.devices.stream = stream, stream.stream_id

    def wait(self, waiter: int, stream: int, until: int | None = None) -> None:
        if waiter != stream or waiter == HOST_WAITS:
            self.on_wait(waiter, stream, self.count_ops() if until is None else until)


class Stream:
    owner: ClassVar[Streams]
    device_type = 1

    def __init__(self, device: Any = None, priority: int = 0, **kwargs: Any) -> None:
        number = 0 if torch.compiler.is_dynamo_compiling() else next(self.owner.ids)
        self.stream_id = self.cuda_stream = self.native_handle = number
        self.priority = priority
        self._device = device
        self._entered: list[StreamContext] = []

    @property
    def device(self) -> torch.device:
        return gpu(self.device_index)

    @property
    def device_index(self) -> int:
        return self.owner.devices.index_of(self._device)

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def wait_stream(self, stream: Stream) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self.owner.wait(self.stream_id, stream.stream_id)

    def wait_event(self, event: Event) -> None:
        event.wait(self)

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self) -> None:
        self.owner.wait(HOST_WAITS, self.stream_id)

    def query(self) -> bool:
        return True

    def is_capturing(self) -> bool:
        return False

    def __enter__(self) -> Stream:
        self._entered.append(StreamContext(self))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._entered.pop().__exit__()


class ExternalStream(Stream):
    def __init__(self, stream_ptr: int, device: Any = None, **kwargs: Any) -> None:
        super().__init__(device)


class StreamContext(contextlib.AbstractContextManager[None]):
    def __init__(self, stream: Stream | None) -> None:
        self.stream = stream
        self._outer: Stream | None = None

    def __enter__(self) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._outer = Stream.owner.current
            Stream.owner.switch(self.stream)

    def __exit__(self, *error: object) -> None:
        if self._outer is not None:
            Stream.owner.switch(self._outer)


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._recorded: tuple[int, int] | None = None

    def record(self, stream: Stream | None = None) -> None:
        if not torch.compiler.is_dynamo_compiling():
            self._recorded = (stream or Stream.owner.current).stream_id, Stream.owner.count_ops()

    def wait(self, stream: Stream | None = None) -> None:
        if self._recorded and not torch.compiler.is_dynamo_compiling():
            Stream.owner.wait((stream or Stream.owner.current).stream_id, *self._recorded)

    def synchronize(self) -> None:
        if self._recorded:
            Stream.owner.wait(HOST_WAITS, *self._recorded)

    def query(self) -> bool:
        return True

    def elapsed_time(self, end_event: Event) -> float:
        return 1.0


def _either(real: type, simulated: type, devices: Devices) -> type:
    """A class that is the real one to code that sees the CPU, and to subclasses."""

    class Either(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            if cls is not either:
                return type.__instancecheck__(cls, instance)
            is_simulated = isinstance(instance, simulated) and is_shown_cuda(devices.wants_cuda)
            return is_simulated or isinstance(instance, real)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not either:
                return super().__call__(*args, **kwargs)
            return (simulated if is_shown_cuda(devices.wants_cuda) else real)(*args, **kwargs)

    either = Either(real.__name__, (real,), {"__module__": "torch"})
    return either
