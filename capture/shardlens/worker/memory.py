"""Measures the memory of a run's processes. Without /proc it finds none."""

from __future__ import annotations

import time
from typing import NamedTuple

from shardlens.worker import processes

_REST_FACTOR = 20
"""An exact reading is used for so many times as long as it took."""
_LONGEST_REST_SECONDS = 2


class _Reading(NamedTuple):
    members: list[int]
    counted_twice: int
    """By how many bytes the sum of their resident memory was too high."""
    expires: float


class MemoryGauge:
    """For some processes and their descendants. It counts what no file backs.

    Forks share pages, which the sum of their resident memory counts many times. The exact figure
    takes the kernel about 10 ms for each GB, during which a process cannot map memory. So it is
    read only when it is old, or when it and the growth of resident memory would pass the limit.
    A write to a shared page is no such growth, and shows at the next reading.
    """

    def __init__(self, pids: tuple[int, ...]) -> None:
        self._pids = pids
        self._last = _Reading([], 0, 0)

    def exceeds(self, limit: int) -> bool:
        members = [member for pid in self._pids for member in processes.family(pid)]
        resident = _total(members, "status", b"RssAnon:", b"RssShmem:")
        if resident <= limit or len(members) == 1:
            return resident > limit
        start, last = time.monotonic(), self._last
        is_fresh = last.members == members and start < last.expires
        if is_fresh and resident - last.counted_twice <= limit:
            return False
        exact = _total(members, "smaps_rollup", b"Pss_Anon:", b"Pss_Shmem:")
        end = time.monotonic()
        expires = end + min(_REST_FACTOR * (end - start), _LONGEST_REST_SECONDS)
        self._last = _Reading(members, resident - exact, expires)
        return exact > limit


def _total(pids: list[int], file: str, *keys: bytes) -> int:
    lines = (line for pid in pids for line in processes.read(f"/proc/{pid}/{file}").splitlines())
    return sum(int(line.split()[1]) << 10 for line in lines if line.startswith(keys))
