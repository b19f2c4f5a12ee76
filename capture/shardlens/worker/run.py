"""One run as the supervisor sees it: a process for each rank, and one in which they meet."""

from __future__ import annotations

import dataclasses
import math
import os
import socket
import time

from shardlens.request import Request
from shardlens.worker import child, processes
from shardlens.worker.rank_process import RankProcess

_MEMORY_CHECK_SECONDS = 0.1


class Run:
    """Every rank of a `record` job reports. In another job one does, in the rest's company."""

    def __init__(self, request: Request, folder: str, replies: int) -> None:
        self._request = request
        self._memory_checked = time.monotonic()
        self._matcher: int | None = None
        os.makedirs(folder, 0o700)
        ranks = request.ranks or [request.rank]
        links = {rank: _connected_pair() for rank in ranks} if len(ranks) > 1 else {}
        # Ranks that share a core each get the time that one would have alone.
        seconds = request.timeout * math.ceil(len(ranks) / processes.usable_cores())
        self.ranks: list[RankProcess] = []
        for rank in ranks:
            reports = request.job == "record" or rank == request.rank
            own = dataclasses.replace(
                request,
                job=request.job if reports else "companion",
                rank=rank,
                matcher=links[rank][0] if links else None,
            )
            self.ranks.append(RankProcess(own, folder, replies if reports else None, seconds))
        if links:
            ends = {rank: link[1] for rank, link in links.items()}
            self._matcher = child.fork_matcher(ends, request.world_size)
        for link in links.values():
            for descriptor in link:
                os.close(descriptor)

    @property
    def pids(self) -> list[int]:
        """Of the processes that have not ended."""
        running = [rank.pid for rank in self.ranks if not rank.has_ended]
        return [*running, self._matcher] if self._matcher else running

    def cancel(self) -> None:
        for rank in self.ranks:
            rank.cancel()

    def watch(self) -> bool:
        """Enforces the limits. Returns whether the ranks that report have all ended."""
        for rank in self.ranks:
            rank.watch()
        if time.monotonic() - self._memory_checked >= _MEMORY_CHECK_SECONDS:
            self._memory_checked = time.monotonic()
            self._limit_memory([rank for rank in self.ranks if not rank.has_ended])
        return all(rank.has_ended for rank in self.ranks if rank.reports)

    def _limit_memory(self, running: list[RankProcess]) -> None:
        """The target's limit is for each rank. Without one, they share a part of the machine."""
        if limit := self._request.memory_limit:
            sharing = [[rank] for rank in running]
        else:
            machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            limit, sharing = machine // 2 if len(self.ranks) == 1 else machine * 3 // 4, [running]
        for ranks in sharing:
            if processes.exceeds_memory([rank.pid for rank in ranks], limit):
                for rank in ranks:
                    rank.stop_for_memory(limit)


def _connected_pair() -> tuple[int, int]:
    """Bare descriptors: a fork closes those of others, which an object would then close again."""
    first, second = socket.socketpair()
    return first.detach(), second.detach()
