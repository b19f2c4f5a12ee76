"""Shows a rank the files that rank 0 wrote, as a shared file system would.

Rank 0 has run to its end before the others start. A rank that saw all its files at once would
resume from a checkpoint that rank 0 wrote later. So a file appears when this rank passes a barrier
that rank 0 passed after writing it, or when this rank plainly expects it.
"""

from __future__ import annotations

import posix
import stat
from collections import Counter

from shardlens.guard.journal import Journal, Notes
from shardlens.guard.overlay import Overlay, mode_of

_POLLS = 8  # Who looks this often for a missing file is waiting for it.


class FirstRank:
    def __init__(self, overlay: Overlay, scratch: str | None) -> None:
        """`scratch` is that of rank 0's run; None in that run itself."""
        self._overlay = overlay
        self._upper_root = scratch and f"{scratch}/files"
        self._changes = iter(Journal(f"{scratch}/changes").read_new() if scratch else ())
        self._unopened = set(Notes(scratch).subjects("unopened") if scratch else ())
        self._misses: Counter[str] = Counter()

    def pass_barrier(self) -> None:
        self._overlay.journal.append("barrier")
        for action, *paths in self._changes:
            if action == "barrier":
                break
            if action in ("write", "move"):
                self._adopt(paths[-1], contents=action == "move")

    def provide(self, path: str, opening: bool) -> bool:
        """Called for a path that is missing. Returns whether it is there now."""
        if not self._upper_root:
            return False
        self._misses[path] += 1
        # What rank 0 also failed to open is an attempt to resume.
        expected = path not in self._unopened if opening else self._misses[path] >= _POLLS
        return expected and self._adopt(self._overlay.resolve(path), contents=False)

    def _adopt(self, view: str, contents: bool) -> bool:
        theirs = f"{self._upper_root}{view}"
        mode = mode_of(theirs)
        self._overlay.refresh()
        if stat.S_ISDIR(mode):
            if not self._overlay.locate(view):
                posix.mkdir(self._overlay.make_room(view))
            for name in posix.listdir(theirs) if contents else ():
                self._adopt(f"{view}/{name}", contents)
        elif mode:
            self._adopt(view.rpartition("/")[0] or "/", contents=False)
            self._overlay.journal.append("link", view, theirs)
        return bool(mode)
