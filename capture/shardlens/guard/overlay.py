"""A copy-on-write view of the file system.

A *view path* is absolute and free of symbolic links, as the script would see it. What the script
writes lies at the same path under the upper folder. The user's own files are the lower layer; a
removal hides a lower path and a rename links to it, so neither copies anything. Where the
kernel has an overlay of its own over the lower layer (`mounts.py`), changes are made there if they
can be, so that native code sees them.
"""

from __future__ import annotations

import errno
import os
import posix
import stat
import threading
from collections.abc import Callable, Sequence

from shardlens.guard import copies
from shardlens.guard.journal import Journal
from shardlens.guard.mounts import Mounts
from shardlens.guard.unwatched import MARK, mode_of, names_in

_MAX_LINKS = 40
_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Overlay:
    def __init__(
        self, scratch: str, folder: str, own_folders: Sequence[str], mounts: Mounts
    ) -> None:
        """`folder` is the rank's. `own_folders`, `scratch` among them, are written directly."""
        self.scratch = scratch
        self.mounts = mounts
        self.keep_changes_in(folder)
        self.on_change: Callable[..., None] = lambda *_: None
        """Gets "write", "remove" or "move", and the view paths."""
        self._own = tuple(f"{folder}/" for folder in own_folders)
        self._links: dict[str, str | None] = {}  # View path to lower path; None hides it.
        self._changed = False
        self._folders: dict[str, str] = {}  # Their view paths, since the last change.
        self._reset_lock()
        os.register_at_fork(after_in_child=self._reset_lock)

    def keep_changes_in(self, folder: str) -> None:
        """There must have been none so far."""
        self.upper_root = f"{folder}/files"
        self.journal = Journal(f"{folder}/changes")

    def refresh(self) -> bool:
        """Takes in what all processes have changed. Returns whether anything ever has."""
        with self._lock:
            for action, *paths in self.journal.read_new():
                self._changed = True
                self._folders = {}
                if action == "remove":
                    self._links[paths[0]] = None
                elif action == "move":
                    self._move_links(*paths)
        return self._changed

    def resolve(self, path: str, follow: bool = True) -> str:
        """The view path of an absolute path. `follow` is about its last part."""
        resolved, parts, links = "", path.split("/")[::-1], 0
        # Each traceback looks at the files of all its frames, and each import at several.
        folder, _, name = path.rpartition("/")
        if "/site-packages/" in folder or folder.startswith(_STANDARD_LIBRARY):
            if (known := self._folders.get(folder)) is None:
                known = self._folders[folder] = self.resolve(folder)
            resolved, parts = known, [name]
        while parts:
            part = parts.pop()
            if part == "..":
                resolved = resolved.rpartition("/")[0]
            elif part not in ("", "."):
                resolved = f"{resolved}/{part}"
                if is_special(resolved) or not (follow or parts):
                    continue
                real, mode = self._find(resolved)
                if real and stat.S_ISLNK(mode):
                    if (links := links + 1) > _MAX_LINKS:
                        raise error(errno.ELOOP)
                    target = posix.readlink(real, dir_fd=MARK)
                    resolved = "" if target.startswith("/") else resolved.rpartition("/")[0]
                    parts += target.split("/")[::-1]
        return resolved or "/"

    def locate(self, view: str) -> str | None:
        """Where the file or folder really is; None if the script would not find it."""
        return self._find(view)[0]

    def upper(self, view: str) -> str:
        return view if self.is_own(view) else self.upper_root + view

    def lower(self, view: str) -> str | None:
        above = view if self._links else ""
        while above:
            if above in self._links:
                target = self._links[above]
                return target and target + view[len(above) :]
            above = above.rpartition("/")[0]
        return None if self.is_own(view) else view

    def view_of(self, real: str) -> str:
        return real.removeprefix(self.upper_root) or "/"

    def is_own(self, view: str) -> bool:
        return f"{view}/".startswith(self._own) or is_special(view)

    def is_folder(self, view: str) -> bool:
        return stat.S_ISDIR(self._find(view)[1])

    def is_untouched(self, view: str) -> bool:
        """Whether the run has changed nothing at this path or below it."""
        is_changed = mode_of(self.upper(view)) or self.mounts.mode_of_change(view)
        return not is_changed and self.lower(view) == view and not self._has_links(view)

    def names(self, view: str) -> list[str]:
        self._require(view)
        if not self.is_folder(view):
            raise error(errno.ENOTDIR)
        prefix = view.rstrip("/") + "/"
        found = dict.fromkeys(_names_in(self.lower(view)) + _names_in(self.upper(view)))
        for path in [path for path in list(self._links) if path.startswith(prefix)]:
            if "/" not in (name := path[len(prefix) :]):
                found[name] = None
                if not self.locate(path):
                    del found[name]
        return list(found)

    def make_writable(self, view: str, keep: bool) -> str:
        """Returns the real path to write. With `keep` it holds what the file held."""
        real, upper = self.locate(view), self.upper(view)
        if real == upper:
            if not self.is_own(view) and not keep:
                copies.unshare(upper)
            self._publish("write", view)
            return upper
        if real and stat.S_ISDIR(mode_of(real)):
            raise error(errno.EISDIR)
        if not keep and self.mounts.mode_of_change(view) and self._is_in_place(view):
            copies.unshare(view)
        if self._is_in_place(view) and self.mounts.prepare_write(view, keep):
            self.journal.append("mounted", view)
            self._publish("write", view)
            return view
        self._make_parents(view)
        if real:
            copies.copy_file(real if keep and stat.S_ISREG(mode_of(real)) else None, upper)
        self._add_to_upper(view)
        self._publish("write", view)
        return upper

    def take_over(self, view: str, real: str) -> None:
        """Makes a hard link to another rank's file, so that what is written in place is shared."""
        if self.is_folder(view):
            raise error(errno.EISDIR)
        self._make_parents(view)
        if mode_of(upper := self.upper(view)):
            posix.unlink(upper, dir_fd=MARK)
        copies.link(real, upper)
        self._add_to_upper(view)

    def make_room(self, view: str) -> str:
        """Returns the real path at which to create something new."""
        if self.locate(view):
            raise error(errno.EEXIST)
        return self.make_writable(view, keep=False)

    def remove(self, view: str, folder: bool) -> None:
        self._require(view)
        if folder and self.names(view):
            raise error(errno.ENOTEMPTY)
        if not folder and self.is_folder(view):
            raise error(errno.EISDIR)
        if mode_of(upper := self.upper(view)):
            (posix.rmdir if folder else posix.unlink)(upper, dir_fd=MARK)
        if self.lower(view) and not (self._is_in_place(view) and self.mounts.remove(view)):
            self.journal.append("remove", view)
        self._publish("remove", view)

    def move(self, source: str, target: str) -> None:
        self._require(source)
        if source == target:
            return
        if target.startswith(f"{source}/"):
            raise error(errno.EINVAL)
        if self.locate(target):
            self.remove(target, folder=self.is_folder(source))
            self.refresh()
        upper = self.upper(source)
        in_place = self._is_in_place(source) and self._is_in_place(target)
        if mode_of(upper) or not (in_place and self.mounts.move(source, target)):
            self._make_parents(target)
            is_all_upper = self.locate(source) == upper and self._is_in_place(source)
            if mode_of(upper):
                copies.move(upper, self.upper(target))
            if self.is_own(source) or (is_all_upper and self.mounts.remove(source)):
                self._add_to_upper(target)
            else:
                self.journal.append("move", source, target)
        self._publish("move", source, target)

    def _find(self, view: str) -> tuple[str | None, int]:
        """What `locate` gives, and its mode."""
        upper, lower = self.upper(view), self.lower(view)
        upper_mode = mode_of(upper)
        if upper_mode and not stat.S_ISDIR(upper_mode):
            return upper, upper_mode
        lower_mode = mode_of(lower) if lower else 0
        if lower_mode and (not upper_mode or stat.S_ISDIR(lower_mode)):
            return lower, lower_mode
        return upper if upper_mode else None, upper_mode

    def _is_in_place(self, view: str) -> bool:
        """Whether the path is mounted, and no removal or rename of this overlay concerns it."""
        return self.mounts.covers(view) and self.lower(view) == view and not self._has_links(view)

    def _has_links(self, view: str) -> bool:
        below = f"{view}/"
        return any(f"{path}/".startswith(below) for link in self._links.items() for path in link)

    def _add_to_upper(self, view: str) -> None:
        self.journal.append("write", view)
        if self._is_in_place(view):
            self.mounts.show(view, self.upper(view))

    def _publish(self, action: str, *views: str) -> None:
        self._folders = {}  # Not every change in the kernel's overlay is in the journal.
        if not self.is_own(views[-1]):
            self.on_change(action, *views)

    def _require(self, view: str) -> None:
        if not self.locate(view):
            raise error(errno.ENOENT)

    def _make_parents(self, view: str) -> None:
        """Also those that do not exist: another rank, or the cluster, would have had them."""
        parent = view.rpartition("/")[0]
        upper = self.upper(parent)
        if stat.S_ISDIR(mode_of(upper)):
            return
        if parent:
            if self.locate(parent) and not self.is_folder(parent):
                raise error(errno.ENOTDIR)
            self._make_parents(parent)
        try:
            posix.mkdir(upper, dir_fd=MARK)
        except FileExistsError:
            return

    def _move_links(self, source: str, target: str) -> None:
        links = {
            target + path[len(source) :] if path.startswith(f"{source}/") else path: lower
            for path, lower in self._links.items()
            if not path.startswith(f"{target}/")
        }
        self._links = links | {target: self.lower(source), source: None}

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()


def is_special(path: str) -> bool:
    """Devices and the kernel's files, which no copy can stand for."""
    return path.startswith(("/proc/", "/sys/", "/dev/")) and not f"{path}/".startswith("/dev/shm/")


def error(number: int) -> OSError:
    return OSError(number, os.strerror(number))


def _names_in(real: str | None) -> list[str]:
    return names_in(real) if real and stat.S_ISDIR(mode_of(real)) else []
