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
        self.snapshots = list(run.snapshots)
        """The later in the script, the later here."""

    def choose(self, request: Request) -> WaitingFork | None:
        """The latest that can go on as this run."""
        able = (each for each in self.snapshots[::-1] if each.accepts(request, self.run.wait_for))
        return next(able, None)

    def keep_later(self, snapshot: WaitingFork) -> None:
        own = len(self.run.snapshots)
        for each in self.snapshots[own:]:
            each.close()
        self.snapshots[own:] = [snapshot]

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

        One that did not get to its last snapshot, as with a typo, replaces nothing.
        """
        name, found = run.snapshot_name, [each.find() for each in run.snapshots]
        if name in self._by_name:
            is_kept = bool(found and found[-1])
        else:
            is_kept = any(found) and not run.is_resumed
        if not is_kept:
            for snapshot in run.snapshots:
                snapshot.close()
            return []
        if run.is_resumed:
            self._by_name[name].keep_later(*run.snapshots)
            return []
        replaced = [self._by_name.pop(name, None)]
        self._by_name[name] = Origin(run)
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
