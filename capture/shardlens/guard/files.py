"""Sends `open` and the functions of `os` to the overlay.

shutil, pathlib, tempfile, glob and the rest are built on these, and need nothing of their own.
"""

from __future__ import annotations

import builtins
import errno
import functools
import os
import posix
import stat
import sys
from typing import Any

from shardlens.guard import copies
from shardlens.guard.divergence import diverge_unless_trusted
from shardlens.guard.hooks import Function, redirect
from shardlens.guard.journal import Notes
from shardlens.guard.listing import Entry, Listing, kind_of
from shardlens.guard.other_ranks import OtherRanks
from shardlens.guard.overlay import Overlay, error
from shardlens.guard.unwatched import MARK, exists, mode_of, names_in

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_NAMELESS = getattr(os, "O_TMPFILE", -1)


class Files:
    def __init__(self, overlay: Overlay, notes: Notes, other_ranks: OtherRanks) -> None:
        self.overlay = overlay
        self._notes = notes
        self.other_ranks = other_ranks
        self._opened: dict[int, str] = {}  # By descriptor, for calls that are relative to one.
        self._kept: set[str] = set()  # The user's files that were changed, but not written anew.
        self._real_folders: dict[str, str] = {}

    def install(self) -> None:
        redirect(builtins, "open", self._open_file)
        redirect(os, "getcwd", lambda original: self.overlay.view_of(original()))
        redirect(os.path, "realpath", self._real_path)
        replacements: dict[Function, tuple[str, ...]] = {
            self._open: ("open",),
            self._inspect: ("stat", "access", "statvfs", "listxattr", "getxattr", "chdir"),
            self._inspect_link: ("lstat", "readlink"),
            self._listdir: ("listdir",),
            self._scandir: ("scandir",),
            self._create: ("mkdir", "mkfifo", "mknod"),
            self._remove: ("remove", "unlink", "rmdir"),
            self._rename: ("rename", "replace"),
            self._link: ("link",),
            self._symlink: ("symlink",),
            self._truncate: ("truncate",),
            self._set_attribute: ("chmod", "chown", "utime", "setxattr", "removexattr"),
            self._set_attribute_of_open_file: ("fchmod", "fchown"),
            self._set_link_attribute: ("lchmod", "lchown"),
        }
        for replacement, names in replacements.items():
            for name in names:
                redirect(os, name, functools.partial(_as_the_script_named_it, replacement))

    def for_reading(
        self, path: Any, kind: str = "read", dir_fd: int | None = None, follow: bool = True
    ) -> str:
        """The real path to read, which does not exist if the script's would not."""
        absolute = self._absolute(path, dir_fd)
        real = self._locate(absolute, kind, follow)
        is_waiting = kind == "listed" or not exists(real)
        if is_waiting and self.other_ranks.look_for(absolute, opening=kind == "read"):
            return self._locate(absolute, kind, follow)
        return real

    def _locate(self, absolute: str, kind: str, follow: bool) -> str:
        real = None
        if self.overlay.refresh():
            view = self.overlay.resolve(absolute, follow)
            real = self.overlay.locate(view)
            if view in self._kept and kind == "read":
                self._note_input(kind, view)
            if stat.S_ISREG(self.overlay.mounts.mode_of_change(view)) and real == view:
                return view
            if real != view and (real or self.overlay.lower(view) != view):
                self._note_moved(kind, real)
                return real or self.overlay.upper(view)
            if not real and exists(absolute):  # A link that leads nowhere has taken its place.
                real = view
        self._note_input(kind, absolute)
        return real or absolute

    def _note_input(self, kind: str, path: str) -> None:
        self._notes.add_input(kind if self.overlay.mounts.existed(path) else "missing", path)

    def for_writing(self, path: Any, keep: bool = False, dir_fd: int | None = None) -> str:
        """The real path to write. With `keep` it holds what the script's file held."""
        diverge_unless_trusted()
        view = self._view(path, dir_fd, follow=True)
        self._note_guarded("write", view)
        if keep and self.overlay.locate(view) == view and not self._is_written(view):
            self._kept.add(view)
        return self.overlay.make_writable(view, keep)

    def _real_path(self, original: Function, /, path: Any, **options: Any) -> Any:
        """`inspect` asks for that of every module's file, and they share their folders."""
        if options or type(path) is not str or not (path[:1] == "/" and path.endswith(".py")):
            return original(path, **options)
        folder, name = os.path.split(path)
        if folder not in self._real_folders:
            self._real_folders[folder] = original(folder)
        real = os.path.join(self._real_folders[folder], name)
        return original(real) if os.path.islink(real) else real

    def _open_file(self, original: Function, /, file: Any, *args: Any, **kwargs: Any) -> Any:
        # Through an opener, the file object keeps the name that the script gave it.
        if len(args) < 7 and kwargs.get("opener") is None:
            kwargs["opener"] = lambda path, flags: os.open(path, flags, 0o666)
        return original(file, *args, **kwargs)

    def _open(
        self, original: Function, /, path: Any, flags: int, mode: int = 0o777, *, dir_fd: Any = None
    ) -> int:
        if flags & _NAMELESS == _NAMELESS:
            real = self.overlay.scratch
        elif flags & os.O_CREAT and flags & os.O_EXCL:
            real = self._make_room(path, dir_fd)
        elif flags & _WRITING:
            if flags & os.O_RDWR and not flags & os.O_TRUNC:
                self.for_reading(path, "found" if flags & os.O_CREAT else "read", dir_fd)
            if not flags & os.O_CREAT and not self.overlay.locate(self._view(path, dir_fd, True)):
                raise error(errno.ENOENT)
            real = self.for_writing(path, not flags & os.O_TRUNC, dir_fd)
        else:
            real = self.for_reading(path, "read", dir_fd, follow=not flags & os.O_NOFOLLOW)
        descriptor: int = original(real, flags, mode, dir_fd=MARK)
        self._opened[descriptor] = self._absolute(path, dir_fd)
        return descriptor

    def _inspect(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(path, int) and os.fspath(path):
            follow = kwargs.get("follow_symlinks", True)
            path = self.for_reading(path, "found", kwargs.pop("dir_fd", None), follow)
            if original in (posix.stat, posix.access):
                kwargs["dir_fd"] = MARK
        return original(path, *args, **kwargs)

    def _inspect_link(self, original: Function, /, path: Any, *, dir_fd: Any = None) -> Any:
        real = self.for_reading(path, "found", dir_fd, follow=False)
        return original(os.fsencode(real) if isinstance(path, bytes) else real, dir_fd=MARK)

    def _listdir(self, original: Function, /, path: Any = None) -> list[Any]:
        view = self._changed_folder(path)
        if view is None and not (isinstance(path, str) and path):
            return original(path)
        names = self.overlay.names(view) if view else names_in(self._absolute(path, None))
        return list(map(os.fsencode, names)) if isinstance(path, bytes) else names

    def _scandir(self, original: Function, /, path: Any = None) -> Any:
        view = self._changed_folder(path)
        if view is None:
            return original(path)
        # To walk a data set or a package must not take a look at each file.
        if self.overlay.is_untouched(view):
            kinds = {entry.name: kind_of(entry) for entry in original(view)}
        else:
            kinds = dict.fromkeys(self.overlay.names(view), 0)
        prefix = "" if isinstance(path, int) else os.fspath("." if path is None else path)
        spell = os.fsencode if isinstance(prefix, bytes) else str
        return Listing(
            Entry(spell(name), os.path.join(prefix, spell(name)), os.path.join(view, name), kind)
            for name, kind in kinds.items()
        )

    def _create(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        original(self._make_room(path, kwargs.pop("dir_fd", None)), *args, **kwargs, dir_fd=MARK)

    def _remove(self, original: Function, /, path: Any, *, dir_fd: Any = None) -> None:
        diverge_unless_trusted()
        self.for_reading(path, "found", dir_fd, follow=False)
        view = self._view(path, dir_fd, follow=False)
        self.overlay.remove(view, folder=original is posix.rmdir)
        self._note_guarded("remove", view)

    def _rename(self, _: Function, /, src: Any, dst: Any, **folders: Any) -> None:
        diverge_unless_trusted()
        self.for_reading(src, "read", folders.get("src_dir_fd"), follow=False)
        source = self._view(src, folders.get("src_dir_fd"), follow=False)
        target = self._view(dst, folders.get("dst_dir_fd"), follow=False)
        self.overlay.move(source, target)
        self._note_guarded("remove", source)
        self._note_guarded("write", target)

    def _link(self, _: Function, /, src: Any, dst: Any, **options: Any) -> None:
        source = self.for_reading(src, "read", options.get("src_dir_fd"))
        posix.stat(source, dir_fd=MARK)
        target = self._make_room(dst, options.get("dst_dir_fd"))
        # A write through a real link would reach the user's file.
        (copies.link if self._is_written(source) else copies.copy_file)(source, target)

    def _symlink(self, original: Function, /, src: Any, dst: Any, *_: Any, **options: Any) -> None:
        original(src, self._make_room(dst, options.get("dir_fd")), dir_fd=MARK)

    def _truncate(self, original: Function, /, path: Any, length: int) -> None:
        if not isinstance(path, int):
            posix.stat(self.for_reading(path))
            path = self.for_writing(path, keep=length > 0)
        original(path, length)

    def _set_attribute(self, original: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        """Changes the mode, owner or times of the script's own files, and ignores the rest."""
        if isinstance(path, int):
            if path not in self._opened:
                return
            path = self._opened[path]
        follow = kwargs.pop("follow_symlinks", True)
        real = self.overlay.locate(self._view(path, kwargs.pop("dir_fd", None), follow))
        if real is None:
            raise error(errno.ENOENT)
        if self._is_written(real) and not stat.S_ISLNK(mode_of(real)):
            original(real, *args, **kwargs)

    def _set_attribute_of_open_file(
        self, original: Function, /, fd: int, *a: Any, **k: Any
    ) -> None:
        self._set_attribute(posix.chmod if original is posix.fchmod else posix.chown, fd, *a, **k)

    def _is_written(self, real: str) -> bool:
        in_scratch = real.startswith(f"{self.overlay.scratch}/")
        return in_scratch or bool(self.overlay.mounts.mode_of_change(real))

    def _set_link_attribute(self, _: Function, /, path: Any, *args: Any, **kwargs: Any) -> None:
        os.lstat(path)

    def _changed_folder(self, path: Any) -> str | None:
        """The view path of a folder to list; None while the real one is all there is to it."""
        path = self._absolute(".", path) if isinstance(path, int) else path
        path = "." if path is None else path
        self.for_reading(path, "searched" if _is_searching() else "listed")
        return self._view(path, None, follow=True) if self.overlay.refresh() else None

    def _make_room(self, path: Any, dir_fd: int | None) -> str:
        view = self._view(path, dir_fd, follow=False)
        if self.overlay.locate(view) == view:
            self.for_reading(view, "found", follow=False)
        else:
            diverge_unless_trusted()
        real = self.overlay.make_room(view)
        self._note_guarded("write", view)
        return real

    def _view(self, path: Any, dir_fd: int | None, follow: bool) -> str:
        self.overlay.refresh()
        return self.overlay.resolve(self._absolute(path, dir_fd), follow)

    def _absolute(self, path: Any, dir_fd: int | None) -> str:
        name = os.fsdecode(path)
        if not name:
            raise error(errno.ENOENT)
        if name.startswith("/"):
            return name
        if dir_fd is None:
            base = os.getcwd()
        else:
            base = self._opened.get(dir_fd) or posix.readlink(f"/proc/self/fd/{dir_fd}")
        return base if name == "." else os.path.join(base, name.removeprefix("./"))

    def _note_moved(self, kind: str, real: str | None) -> None:
        if real and not real.startswith(f"{self.overlay.scratch}/"):
            self._note_input(kind, real)

    def _note_guarded(self, action: str, view: str) -> None:
        self._real_folders.clear()
        if not self.overlay.is_own(view):
            self._notes.add(action, view)


def _is_searching() -> bool:
    """The search for installed packages lists the script's folder, which most edits change."""
    frame = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith("shardlens."):
        frame = frame.f_back
    return frame.f_globals.get("__name__") in ("importlib.metadata", "importlib_metadata")


def _as_the_script_named_it(
    replacement: Function, original: Function, /, *args: Any, **kwargs: Any
) -> Any:
    """An error names the script's path, not the overlay's."""
    try:
        return replacement(original, *args, **kwargs)
    except OSError as failure:
        if original is posix.access:
            return False
        path = args[0] if args else kwargs.get("path", kwargs.get("src"))
        failure.filename = os.fspath(path) if isinstance(path, os.PathLike) else path
        raise
