"""The snapshots that a worker keeps, with the runs whose folders and guards they still use."""

from __future__ import annotations

from shardlens.request import Request
from shardlens.worker.run import Run
from shardlens.worker.snapshots import WaitingFork

_MOST_ORIGINS = 2


class Origin:
    """A run's snapshots, and the latest that a run which went on from it has left."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self._later: WaitingFork | None = None

    @property
    def snapshots(self) -> list[WaitingFork]:
        """The latest in the script comes first."""
        return list(filter(None, (self._later, self.run.snapshot, self.run.early_snapshot)))

    def reach(self) -> int:
        """How far its run came: 0 to no snapshot, 1 to the early one, 2 to the other."""
        own = enumerate((self.run.early_snapshot, self.run.snapshot), 1)
        return max((number for number, each in own if each and each.find()), default=0)

    def choose(self, request: Request) -> WaitingFork | None:
        """The latest that can go on as this run."""
        able = (each for each in self.snapshots if each.accepts(request, self.run.wait_for))
        return next(able, None)

    def keep_later(self, snapshot: WaitingFork | None) -> None:
        if self._later:
            self._later.close()
        self._later = snapshot

    def close(self) -> None:
        for each in self.snapshots:
            each.close()


class Origins:
    """By the name that the server gave, the oldest first."""

    def __init__(self) -> None:
        self._by_name: dict[str, Origin] = {}

    def get(self, name: str) -> Origin | None:
        return self._by_name.get(name)

    def inherit(self, run: Run) -> list[Run]:
        """Keeps what a run that has ended leaves. Returns the runs that are given up for it.

        One that did not get as far as the last, as with a typo, replaces nothing.
        """
        name, new = run.snapshot_name, Origin(run)
        old = self._by_name.get(name)
        if run.is_resumed and old and new.reach():
            old.keep_later(run.snapshot)
            return []
        if run.is_resumed or new.reach() < max(1, old.reach() if old else 0):
            new.close()
            return []
        replaced = [self._by_name.pop(name, None)]
        self._by_name[name] = new
        if len(self._by_name) > _MOST_ORIGINS:
            replaced.append(self._by_name.pop(next(iter(self._by_name))))
        for origin in filter(None, replaced):
            origin.close()
        return [origin.run for origin in replaced if origin]

    def needs(self, run: Run) -> bool:
        return any(origin.run is run for origin in self._by_name.values())

    def pids(self) -> list[int]:
        snapshots = (each for origin in self._by_name.values() for each in origin.snapshots)
        return [pid for each in snapshots if (pid := each.find())]
