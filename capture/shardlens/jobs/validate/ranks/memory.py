"""Tells, before memory runs out, that a model is too large for this machine."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook

from shardlens.jobs.validate.errors import Limit
from shardlens.patching.limit import SimulationLimit
from shardlens.record.session import Session
from shardlens.request import Record, Request

PROCESS_BYTES = 64 << 20
"""What a forked rank soon stops sharing with the worker."""
_COPIES_OF_A_PARAMETER = 8
"""Itself, its gradient and two moments, in the ranks together and again in the reference."""
_COPIES_OF_A_TENSOR = 2
"""In the rank that is captured, and in the backend."""
_WAY_OUT = (
    "set `validate-args` in the target to arguments that select a small model and a short "
    "sequence; what is wrong with the sharding shows at any size"
)


class TooLarge(SimulationLimit):
    """Ends a rank's run."""


class Budget:
    """One rank's view of the memory that the whole validation may take."""

    def __init__(self, total: int, ranks: int) -> None:
        self.total = total
        self.ranks = ranks
        self.exceeded = False
        self.is_small = True
        """The run needs at most a quarter of the total."""
        self._parameters: dict[tuple[int, str], int] = {}
        self.parameter_bytes = 0

    def watch_parameters(self) -> None:
        """A model is declared, often on the meta device, long before it takes memory."""

        def count(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
            size = parameter.numel() * parameter.element_size()
            self.parameter_bytes += size - self._parameters.get((id(module), name), 0)
            self._parameters[id(module), name] = size
            self._stop_above(self.parameter_bytes * _COPIES_OF_A_PARAMETER)

        register_module_parameter_registration_hook(count)

    def expect(self, arguments: dict[str, Any]) -> None:
        """Before a factory runs."""
        size = arguments.get("size")
        if isinstance(size, list | tuple):
            self.check(math.prod(size) * (arguments.get("dtype") or torch.float32).itemsize)

    def check(self, allocated: int) -> None:
        """Freed tensors count too, since locating a divergence looks at all of them."""
        self._stop_above(allocated * self.ranks * _COPIES_OF_A_TENSOR)

    def _stop_above(self, needed: int) -> None:
        self.is_small &= 4 * needed <= self.total
        if needed > self.total and not self.exceeded:
            self.exceeded = True
            raise TooLarge("the model is too large to validate on this machine")


def available_memory(request: Request) -> int:
    """What is free now, within the limits of the run and of the container."""
    sizes = [request.memory_limit or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2]
    for path, label, unit in (
        ("/proc/meminfo", "MemAvailable:", 1024),
        ("/sys/fs/cgroup/memory.max", "", 1),
    ):
        text = Path(path).read_text() if os.access(path, os.R_OK) else ""
        if label in text and (words := text[text.index(label) + len(label) :].split()):
            sizes += [int(words[0]) * unit] if words[0].isdigit() else []
    return min(sizes)


class _Measured(SimulationLimit):
    """The first forward pass has ended."""


def estimate(request: Request) -> int:
    """Simulates rank 0 through its first forward pass, and sums up what it takes."""
    budget = Budget(1 << 62, request.world_size)
    allocated = 0

    def count(records: list[Record]) -> None:
        nonlocal allocated
        allocated += sum(record[1] for record in records if record[0] == "storage")
        if records[-1] == ("mark", "forward"):
            raise _Measured("")

    session = Session(request, count)
    session.record_everything(see_values=False)
    budget.watch_parameters()
    if not isinstance(session.run_script(), _Measured):
        session.writer.flush()
    tensors = allocated * request.world_size * _COPIES_OF_A_TENSOR
    return max(tensors, budget.parameter_bytes * _COPIES_OF_A_PARAMETER)


def refusal(needed: int, available: int, ranks: int) -> Limit:
    amount = f"at least {_spell(needed)}" if needed > available else "more"
    return Limit(
        f"validating {ranks} ranks of this model with real numbers needs {amount} of memory, "
        f"and {_spell(available)} may be used",
        _WAY_OUT if ranks * PROCESS_BYTES < available else f"lower `--world-size`, and {_WAY_OUT}",
    )


def _spell(size: int) -> str:
    power = min(max(size.bit_length() - 1, 0) // 10, 5)
    return f"{size / 1024**power:.1f} {['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB'][power]}"
