"""The snapshots that a worker keeps, with the runs whose folders and guards they still use."""

from __future__ import annotations

from shardlens.request import Request
from shardlens.worker.run import Run
from shardlens.worker.snapshots import Snapshot

_MOST_ORIGINS = 2


class Origin:
    """A run's snapshot, and the latest that a run which went on from it has left."""

    def __init__(self, run: Run) -> None:
        assert run.snapshot
        self.run = run
        self.snapshots = [run.snapshot]
        """The later in the script, the later here."""

    def choose(self, request: Request) -> Snapshot | None:
        """The latest that can go on as this run. Those after it are given up."""
        while not self.snapshots[-1].accepts(request):
            if len(self.snapshots) == 1:
                return None
            self.snapshots.pop().close()
        return self.snapshots[-1]

    def prune(self) -> None:
        """While no run can be about to leave one."""
        first, *later = self.snapshots
        kept = [each for each in later if each.pid][-1:]
        for each in later:
            if each not in kept:
                each.close()
        self.snapshots = [first, *kept]

    def close(self) -> None:
        for each in self.snapshots:
            each.close()


class Origins:
    """By the name that the server gave, the oldest first."""

    def __init__(self) -> None:
        self._by_name: dict[str, Origin] = {}

    def add(self, run: Run) -> list[Run]:
        """Returns the runs whose snapshots have been given up for it."""
        replaced = [self._by_name.pop(run.snapshot_name, None)]
        self._by_name[run.snapshot_name] = Origin(run)
        if len(self._by_name) > _MOST_ORIGINS:
            replaced.append(self._by_name.pop(next(iter(self._by_name))))
        for origin in filter(None, replaced):
            origin.close()
        return [origin.run for origin in replaced if origin]

    def get(self, name: str) -> Origin | None:
        return self._by_name.get(name)

    def note_end(self, run: Run) -> None:
        if origin := self._by_name.get(run.snapshot_name):
            origin.prune()
            if origin.run is run and not origin.snapshots[0].pid:
                self._by_name.pop(run.snapshot_name).close()

    def needs(self, run: Run) -> bool:
        return any(origin.run is run for origin in self._by_name.values())

    def pids(self) -> list[int]:
        snapshots = (each for origin in self._by_name.values() for each in origin.snapshots)
        return [pid for each in snapshots if (pid := each.pid)]
