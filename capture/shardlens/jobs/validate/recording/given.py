"""Hands the script on one rank the batches and the weights that the ranks had."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from shardlens.tensors.operators import Operator


class GivenResult(NamedTuple):
    """`server/analysis/validation/backend.h` documents this and `GivenMemory`."""

    operation: str
    frame: int
    occurrence: int
    output: int
    numbers: torch.Tensor


class GivenMemory(NamedTuple):
    before: int
    storage: int
    offset: int
    strides: list[int]
    numbers: torch.Tensor


class Given:
    """What does not fit is left out: the server looks at what the run really had."""

    def __init__(self, results: list[GivenResult], memories: list[GivenMemory]) -> None:
        self._results: dict[tuple[str, int, int], dict[int, torch.Tensor]] = defaultdict(dict)
        for each in results:
            self._results[each.operation, each.frame, each.occurrence][each.output] = each.numbers
        self._counts: Counter[tuple[str, int]] = Counter()
        self._pending = sorted(memories, key=lambda each: each.before, reverse=True)
        self._storages: dict[int, Any] = dict.fromkeys(each.storage for each in memories)

    def note_storage(self, number: int, memory: torch.UntypedStorage) -> None:
        if number in self._storages:
            self._storages[number] = memory

    def write_due(self, ops: int) -> Iterator[GivenMemory]:
        """Writes what is due when `ops` ops have begun, and yields it."""
        while self._pending and self._pending[-1].before <= ops:
            due = self._pending.pop()
            memory, numbers = self._storages[due.storage], due.numbers
            steps = zip(numbers.shape, due.strides, strict=True)
            end = due.offset + 1 + sum((size - 1) * stride for size, stride in steps)
            if memory is not None and end * numbers.element_size() <= memory.nbytes():
                window = torch.empty(0, dtype=numbers.dtype, device=memory.device)
                window.set_(memory, due.offset, numbers.shape, due.strides).copy_(numbers)
                yield due

    def replace(self, operator: Operator, frame: int, result: Any) -> Any:
        """Called for each op that no other one encloses. None leaves its result as it is."""
        if not self._results:
            return None
        place = (operator.name, frame)
        outputs = self._results.get((*place, self._counts[place]))
        self._counts[place] += 1
        if outputs is None:
            return None
        positions = iter(range(len(result) if isinstance(result, list | tuple) else 1))

        def swap(own: torch.Tensor) -> torch.Tensor:
            numbers = outputs.get(next(positions))
            if numbers is None or (operator.written and numbers.shape != own.shape):
                return own
            return own.copy_(numbers) if operator.written else numbers.to(own, copy=True)

        return tree_map_only(torch.Tensor, swap, result)
