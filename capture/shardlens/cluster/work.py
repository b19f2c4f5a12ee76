"""The handles that in-place collectives return, and what the script does with them."""

from __future__ import annotations

import weakref
from typing import Any, Protocol

import torch
from torch._C._distributed_c10d import _create_work_from_future

from shardlens.patching.patches import Function, Patches
from shardlens.tensors.operators import Operator, tensors_in


class Awaitable(Protocol):
    source: int
    """The position of a message's sender, once it has arrived."""

    def wait(self) -> None: ...

    def poll(self) -> bool:
        """Whether it has ended. It waits, unless that would hold the run up."""

    def watch(self) -> bool:
        """The same for the script, which may then act on the answer."""

    def give_future(self) -> None:
        """The script has taken a future, which it or native code may wait for."""


class Works:
    """torch's native code sees handles that are complete. Python's calls on them do wait."""

    def __init__(self) -> None:
        self._awaited: weakref.WeakKeyDictionary[Any, list[Awaitable]] = weakref.WeakKeyDictionary()
        self._newest: Any = None
        """Kept until its caller has it, so that the caller gets this very object."""

    def install(self, patches: Patches) -> None:
        def wait(original: Function, work: Any, /, *_: Any, **__: Any) -> Any:
            """A handle that comes from a future refuses a time limit."""
            for each in self._behind(work):
                each.wait()
            return original(work)

        def is_completed(original: Function, work: Any) -> bool:
            answers = [each.watch() for each in self._behind(work)]
            return all(answers) and original(work)

        def get_future(original: Function, work: Any) -> Any:
            future = original(work)
            self._awaited[future] = self._behind(work)
            for each in self._awaited[future]:
                each.give_future()
            return future

        def use_futures(original: Function, futures: Any, /, *args: Any, **kwargs: Any) -> Any:
            for future in futures if isinstance(futures, list | tuple) else [futures]:
                is_completed(bool, future)
            return original(futures, *args, **kwargs)

        def source_rank(original: Function, work: Any) -> int:
            return next((each.source for each in self._behind(work)), -1)

        patches.wrap("torch.distributed:Work.wait", wait)
        patches.wrap("torch.distributed:Work.block_current_stream", lambda _, work: work.wait())
        patches.wrap("torch.distributed:Work.is_completed", is_completed)
        patches.wrap("torch.distributed:Work.get_future", get_future)
        for name in ("wait", "done", "value", "then", "add_done_callback"):
            patches.wrap(f"torch._C:Future.{name}", use_futures)
        patches.wrap("torch._C:_collect_all", use_futures)
        patches.wrap("torch._C:wait", use_futures)
        patches.wrap("torch.distributed:Work._source_rank", source_rank)

    def create(self, awaited: list[Awaitable], tensors: list[torch.Tensor]) -> Any:
        """The fake group's own handle has no result, and DDP's hooks read one."""
        future = torch.futures.Future()
        future.set_result(tensors)
        self._newest = _create_work_from_future(future)
        self._awaited[self._newest] = awaited
        return self._newest

    def result_of(self, operator: Operator, arguments: dict[str, Any], awaited: Awaitable) -> Any:
        """What an operator that fills its arguments returns."""
        assert operator.collective
        payload = arguments.get(operator.collective.receives, next(iter(arguments.values())))
        results = [
            payload if holds_tensors else self.create([awaited], tensors_in(payload)).boxed()
            for holds_tensors in operator.returns_tensors
        ]
        return tuple(results) if len(results) > 1 else next(iter(results), None)

    def is_held(self, awaited: Awaitable) -> bool:
        """Whether Python still has a handle with which to wait for it."""
        self._newest = None
        return any(awaited in each for each in self._awaited.values())

    def _behind(self, work: Any) -> list[Awaitable]:
        self._newest = None
        return self._awaited.get(work, [])
