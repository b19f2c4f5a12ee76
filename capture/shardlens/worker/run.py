"""One run as the supervisor sees it: a process for each rank, and one in which they meet."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
import selectors
import socket
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from shardlens import guard
from shardlens.request import Request
from shardlens.worker import child, processes, scratch
from shardlens.worker.memory import MemoryGauge
from shardlens.worker.rank_process import Output, RankProcess, Start
from shardlens.worker.requested_ranks import RequestedRanks
from shardlens.worker.snapshots import WaitingFork

_MEMORY_CHECK_SECONDS = 0.1
_PATIENCE_SECONDS = 3.0

Add = Callable[[Start], RankProcess]


class _Awaited(NamedTuple):
    """A rank that has not started, since the first may fork it."""

    request: Request
    fork: WaitingFork
    add: Add
    first: RankProcess


class Run:
    """Every rank of a `record` job reports. In another job one does, in the rest's company.

    A validation's ranks meet in the job's own process, which asks for them, and reports for them.
    """

    def __init__(
        self,
        request: Request,
        folder: str,
        replies: int,
        selector: selectors.BaseSelector,
        origin: WaitingFork | None = None,
    ) -> None:
        """With `origin`, it goes on from that snapshot."""
        self.folder = folder
        self.snapshot: WaitingFork | None = None
        """The one that it leaves."""
        self.early_snapshot: WaitingFork | None = None
        """The one that it may leave before that, unless it is resumed."""
        self.snapshot_name = request.snapshot
        self.is_resumed = origin is not None
        self.ranks: list[RankProcess] = []
        self._request = request
        self._selector = selector
        self._memory_checked = time.monotonic()
        self._gauge_of = functools.cache(MemoryGauge)
        self._matcher: int | None = None
        self._requested: RequestedRanks | None = None
        self._awaited: dict[int, _Awaited] = {}
        self._descriptors: list[int] = []
        self._native_calls: list[guard.NativeCalls] = []
        self._in_shared_memory: set[str] = set()
        os.makedirs(folder, 0o700)
        if origin:
            self._resume(origin, replies)
        elif request.job == "validate":
            self._start_validation(replies)
        else:
            self._start_ranks(replies)

    @property
    def pids(self) -> list[int]:
        """Of the processes that have not ended."""
        running = [rank.pid for rank in self.ranks if not rank.has_ended]
        awaited = (each.fork for each in self._awaited.values())
        forks = filter(None, (self.early_snapshot, self.snapshot, *awaited))
        return list(filter(None, (*running, *(each.find() for each in forks), self._matcher)))

    def cancel(self) -> None:
        for descriptor in list(self._awaited):
            self._stop_awaiting(descriptor)
        for rank in self.ranks:
            rank.cancel()

    def watch(self) -> bool:
        """Enforces the limits. Returns whether the ranks that report have all ended."""
        for rank in self.ranks:
            rank.watch()
        self._start_awaited()
        if time.monotonic() - self._memory_checked >= _MEMORY_CHECK_SECONDS:
            self._limit_memory([rank for rank in self.ranks if not rank.has_ended])
            self._memory_checked = time.monotonic()
        return not self._awaited and all(rank.has_ended for rank in self.ranks if rank.reports)

    def read(self, _: int) -> None:
        """The first rank has said whether it has forked another."""
        self._start_awaited()

    def wait_for(self, descriptor: int) -> bool:
        """For the answer of its snapshot, which may first need one to a call on a file."""
        deadline = time.monotonic() + _PATIENCE_SECONDS
        with selectors.PollSelector() as selector:
            for calls in (None, *self._native_calls):
                selector.register(
                    calls.descriptor if calls else descriptor, selectors.EVENT_READ, calls
                )
            while (left := deadline - time.monotonic()) > 0:
                for key, _ in selector.select(left):
                    if key.data is None:
                        return True
                    key.data.read(key.fd)
        return False

    def close(self) -> None:
        """Passes on what its processes left. All of them must be gone, but a snapshot."""
        self._stop_listening(self._descriptors)
        for rank in self.ranks:
            rank.drain()
        if self._requested:
            self._requested.close()

    def release(self) -> None:
        """After `close`: removes what a snapshot would still need."""
        self._stop_listening([calls.descriptor for calls in self._native_calls])
        for calls in self._native_calls:
            os.close(calls.descriptor)
        guard.remove_all(self._in_shared_memory)
        scratch.remove(self.folder)

    def _stop_listening(self, descriptors: list[int]) -> None:
        for descriptor in descriptors:
            if descriptor in self._selector.get_map():
                self._selector.unregister(descriptor)

    def _resume(self, snapshot: WaitingFork, replies: int) -> None:
        def resume(records: int, printed: int, _: int) -> int:
            return snapshot.resume(self._request, records, printed, theirs)

        self.snapshot, theirs = _expect_fork()
        self._add(self._request, replies, self._request.timeout, Output(), resume)
        os.close(theirs)

    def _start_ranks(self, replies: int) -> None:
        request = self._request
        ranks = request.ranks or [request.rank]
        links = {rank: _connected_pair() for rank in ranks} if len(ranks) > 1 else {}
        # Ranks that share a core each get the time that one would have alone.
        seconds = request.timeout * math.ceil(len(ranks) / processes.usable_cores())
        if links:
            ends = {rank: link[1] for rank, link in links.items()}
            self._matcher = child.fork_matcher(ends, request.world_size)
            for descriptor in ends.values():
                os.close(descriptor)
        members: list[tuple[Request, Add]] = []
        for rank in ranks:
            reports = request.job == "record" or rank == request.rank
            own = dataclasses.replace(
                request,
                job=request.job if reports else "companion",
                rank=rank,
                matcher=links[rank][0] if links else None,
            )
            add = functools.partial(self._add, own, replies if reports else None, seconds, Output())
            members.append((own, add))
        for together in [members] if request.job == "record" else [[each] for each in members]:
            self._start_together(together)

    def _start_together(self, members: list[tuple[Request, Add]]) -> None:
        """The first forks the others, after the imports. It takes over their matchers."""
        (request, add), *others = members
        pairs = {other.rank: _connected_pair() for other, _ in others}
        first = add(self._forker(request, {rank: theirs for rank, (_, theirs) in pairs.items()}))
        for other, add in others:
            ours = pairs[other.rank][0]
            self._awaited[ours] = _Awaited(other, WaitingFork(ours), add, first)
            self._selector.register(ours, selectors.EVENT_READ, self)
        if not others:
            self._share_a_core(first)
        if request.matcher is not None:
            os.close(request.matcher)

    def _start_awaited(self) -> None:
        """Resumes each that the first rank has forked, and starts those that it will not."""
        for descriptor, (request, fork, add, first) in list(self._awaited.items()):
            if fork.find():
                rank = add(functools.partial(_resume_sibling, fork, request))
            elif fork.is_announced or first.has_ended:
                rank = add(self._forker(request))
            else:
                continue
            self._stop_awaiting(descriptor)
            self._share_a_core(rank)
            if not self._awaited and not first.has_ended:
                self._share_a_core(first)
                # It may have to wait for them to import what it has.
                first.restart_clock()

    def _share_a_core(self, rank: RankProcess) -> None:
        """A validation's own request names no ranks, so they keep their priority."""
        processes.share_a_core(rank.pid, len(self._request.ranks) or 1)

    def _stop_awaiting(self, descriptor: int) -> None:
        request, fork, *_ = self._awaited.pop(descriptor)
        self._selector.unregister(descriptor)
        fork.close()
        assert request.matcher is not None
        os.close(request.matcher)

    def _start_validation(self, replies: int) -> None:
        from shardlens import jobs

        output, seconds = Output(), self._request.timeout

        started: dict[tuple[int, int], RankProcess] = {}

        def add(request: Request, start: Start) -> RankProcess:
            name = request.attempt, request.rank
            shown = output if name == (0, 0) else Output()
            started[name] = self._add(request, None, seconds, shown, start)
            return started[name]

        def start(requests: list[Request]) -> None:
            self._start_together([(each, functools.partial(add, each)) for each in requests])

        def end(request: Request) -> dict[str, Any]:
            return started[request.attempt, request.rank].end()

        jobs.prepare("validated_rank")
        ours, theirs = _connected_pair()
        self._requested = RequestedRanks(ours, start, end)
        self._listen(ours, self._requested)
        own = dataclasses.replace(self._request, supervisor=theirs)
        self._add(own, replies, seconds, output, self._forker(own))
        os.close(theirs)

    def _forker(self, request: Request, siblings: dict[int, int] | None = None) -> Start:
        """For a rank that starts from the top. `siblings` lead to those that it may fork."""
        ours, theirs = _connected_pair()
        self._native_calls.append(guard.NativeCalls(ours, self.folder, self._in_shared_memory))
        self._selector.register(ours, selectors.EVENT_READ, self._native_calls[-1])
        to_snapshots, to_siblings = None, siblings or {}
        if request.snapshot:
            self.early_snapshot, to_early = _expect_fork()
            self.snapshot, to_other = _expect_fork()
            to_snapshots = to_early, to_other

        def fork(records: int, printed: int, questions: int) -> int:
            supervisor = os.getpid()
            if not (pid := os.fork()):
                ends = child.Descriptors(
                    records, printed, questions, theirs, to_snapshots, to_siblings
                )
                child.main(request, self.folder, supervisor, ends)
            for descriptor in (theirs, *(to_snapshots or ()), *to_siblings.values()):
                os.close(descriptor)
            return pid

        return fork

    def _add(
        self,
        request: Request,
        replies: int | None,
        seconds: float,
        output: Output,
        start: Start,
    ) -> RankProcess:
        rank = RankProcess(request, self.folder, replies, seconds, output, start)
        self.ranks.append(rank)
        for descriptor in rank.descriptors:
            self._listen(descriptor, rank)
        return rank

    def _listen(self, descriptor: int, reader: RankProcess | RequestedRanks) -> None:
        self._descriptors.append(descriptor)
        self._selector.register(descriptor, selectors.EVENT_READ, reader)

    def _limit_memory(self, running: list[RankProcess]) -> None:
        """The target's limit is for each rank, or for a whole validation.

        Without one, the ranks share a part of the machine.
        """
        limit, sharing = self._request.memory_limit, [running]
        if not limit:
            machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
            limit = machine * 3 // 4 if len(self._request.ranks) > 1 else machine // 2
        elif not self._requested:
            sharing = [[rank] for rank in running]
        for ranks in sharing:
            if self._gauge_of(tuple(rank.pid for rank in ranks)).exceeds(limit):
                for rank in ranks:
                    rank.stop_for_memory(limit)


def _resume_sibling(fork: WaitingFork, request: Request, records: int, printed: int, _: int) -> int:
    assert request.matcher is not None
    return fork.resume(request, records, printed, request.matcher)


def _expect_fork() -> tuple[WaitingFork, int]:
    """With the rank's end."""
    ours, theirs = _connected_pair()
    return WaitingFork(ours), theirs


def _connected_pair() -> tuple[int, int]:
    """Bare descriptors: a fork closes those of others, which an object would then close again."""
    first, second = socket.socketpair()
    return first.detach(), second.detach()
