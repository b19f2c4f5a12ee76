"""Shows a rank what the other ranks did to files, when a shared file system surely would.

Each rank has an overlay of its own, so ranks that race for a file give the same result in every
run. A change reaches a rank with the first collective that follows it, or when the rank plainly
expects it. Of two changes to a path that neither rank knew of the other, each keeps its own.
"""

from __future__ import annotations

import contextlib
import posix
import stat
import time
from typing import Any

from shardlens.guard.journal import Journal
from shardlens.guard.mounts import changed_in
from shardlens.guard.native_calls import changes_of
from shardlens.guard.overlay import Overlay
from shardlens.guard.unwatched import MARK, mode_of, names_in
from shardlens.request import Request

Clock = dict[int, int]
"""For each rank that has changed files, how many of its changes are known."""

# Who looks this often and this long for a missing file, or into a folder, is waiting.
_POLLS, _POLLING_SECONDS = 3, 0.5


def folder_of(scratch: str, attempt: int, rank: int) -> str:
    return f"{scratch}/rank-{attempt}-{rank}"


class OtherRanks:
    def __init__(self, overlay: Overlay, scratch: str, request: Request) -> None:
        self._overlay = overlay
        self._rank = request.rank
        self._folders = {
            rank: folder_of(scratch, request.attempt, rank)
            for rank in (request.rank, *request.ranks)
        }
        self._journals = {r: Journal(f"{folder}/published") for r, folder in self._folders.items()}
        self._changes: dict[int, list[list[Any]]] = {r: [] for r in self._journals}
        self._clock: Clock = {}
        self._last_change: dict[str, tuple[int, int]] = {}
        """For a path, the rank and the number of the change that this rank sees."""
        self._looks: dict[str, tuple[int, float]] = {}
        """For a path, how often and since when the rank has looked without changing any file."""
        self._has_written = False
        """Since the last collective."""
        self._is_adopting = False
        self._native_changes = changes_of(self._folders[request.rank])
        if len(self._journals) > 1:
            overlay.on_change = self._publish

    def can_become_another(self) -> bool:
        """Only a view in which nothing has changed is that of every rank."""
        return not self.clock() and self._overlay.mounts.can_be_left()

    def become(self, rank: int) -> None:
        if rank != self._rank:
            self._rank = rank
            self._native_changes = changes_of(self._folders[rank])
            self._overlay.keep_changes_in(self._folders[rank])
        self._overlay.mounts.settle(self._folders[rank])

    def clock(self) -> Clock:
        """To go with a collective."""
        self.publish_native_changes()
        for _, _, *paths in self._journals[self._rank].read_new():
            number = self._clock[self._rank] = self._clock.get(self._rank, 0) + 1
            self._last_change.update(dict.fromkeys(paths, (self._rank, number)))
        return dict(self._clock)

    def publish_native_changes(self) -> None:
        if self._overlay.mounts.tops and len(self._journals) > 1:
            for path in dict.fromkeys(entry[0] for entry in self._native_changes.read_new()):
                mode = mode_of(path)
                # As if moved there, a folder brings its contents.
                action = "move" if stat.S_ISDIR(mode) else "write" if mode else "remove"
                self._publish(action, *[path] * (2 if action == "move" else 1))

    def advance(self, clock: Clock) -> None:
        """Takes over the changes up to those that came with a collective."""
        self._has_written = False
        due = []
        for rank, count in clock.items():
            known = self._clock.get(rank, 0)
            if count > known and rank != self._rank and rank in self._journals:
                changes = self._read(rank)[known:count]
                due += [(rank, number, each) for number, each in enumerate(changes, known + 1)]
                self._clock[rank] = count
        if due:
            self.clock()
            # A change comes after all that its rank knew of.
            due.sort(key=lambda each: (sum(each[2][0].values()), each[0], each[1]))
            for rank, number, (seen, action, *paths) in due:
                self._adopt(rank, number, seen, action, paths)

    def look_for(self, path: str, opening: bool) -> bool:
        """Called for a missing path or a listing. Returns whether anything has changed.

        A rank that writes may be filling a cache under a lock, which is its own copy here. It must
        not be shown the half-filled cache of another.
        """
        others = [rank for rank in self._journals if rank != self._rank]
        if not others:
            return False
        count, since = self._looks.get(path) or (0, time.monotonic())
        self._looks[path] = count + 1, since
        is_polling = count + 1 >= _POLLS and time.monotonic() - since >= _POLLING_SECONDS
        if not is_polling and (self._has_written or not opening):
            return False
        before, view = self.clock(), self._overlay.resolve(path)
        having = [rank for rank in others if mode_of(self._upper(rank, view))]
        self.advance({rank: len(self._read(rank)) for rank in having})
        return self._clock != before

    def _publish(self, action: str, *paths: str) -> None:
        if not self._is_adopting:
            self._has_written = True
            self._looks.clear()
            self._journals[self._rank].append(self.clock(), action, *paths)

    def _read(self, rank: int) -> list[list[Any]]:
        self._changes[rank] += self._journals[rank].read_new()
        return self._changes[rank]

    def _upper(self, rank: int, view: str) -> str:
        """Where a rank keeps what it has written there."""
        own = f"{self._folders[rank]}/files{view}"
        return own if mode_of(own) else changed_in(self._folders[rank], view)

    def _adopt(
        self, rank: int, number: int, seen: dict[str, int], action: str, paths: list[str]
    ) -> None:
        author, earlier = self._last_change.get(paths[-1], (rank, 0))
        if author != rank and seen.get(str(author), 0) < earlier:
            return
        self._last_change.update(dict.fromkeys(paths, (rank, number)))
        overlay = self._overlay
        overlay.refresh()
        self._is_adopting = True
        try:
            # The source may be gone by now, or the folder hold what only this rank has written.
            with contextlib.suppress(OSError):
                if action == "remove":
                    overlay.remove(paths[0], folder=overlay.is_folder(paths[0]))
                elif action == "move":
                    overlay.move(*paths)
            if action != "remove":
                with contextlib.suppress(OSError):
                    self._link(rank, paths[-1], contents=action == "move")
        finally:
            self._is_adopting = False

    def _link(self, rank: int, view: str, contents: bool) -> None:
        theirs, overlay = self._upper(rank, view), self._overlay
        overlay.refresh()
        if stat.S_ISDIR(mode_of(theirs)):
            if not overlay.locate(view):
                posix.mkdir(overlay.make_room(view), dir_fd=MARK)
            for folder in {theirs, changed_in(self._folders[rank], view)} if contents else ():
                for name in names_in(folder) if stat.S_ISDIR(mode_of(folder)) else ():
                    self._link(rank, f"{view}/{name}", contents)
        elif mode_of(theirs) and not stat.S_ISCHR(mode_of(theirs)):  # The kernel's mark of removal.
            overlay.take_over(view, theirs)
