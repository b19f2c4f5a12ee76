"""A mount namespace, in which the kernel's overlay lies over the folders that a script uses.

Native code and programs may then change files, and see what the script has changed. What the kernel
cannot do, or only by copying much, is left to `overlay.py`: each method says whether it was done.
"""

from __future__ import annotations

import contextlib
import os
import posix
import re
import stat
import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from shardlens.guard.copies import COPY_LIMIT
from shardlens.guard.system_calls import call
from shardlens.guard.unwatched import MARK, exists, make_folders, mode_of

_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_BIND, _RECURSIVE, _FOLLOW_THE_HOST = 0x1000, 0x4000, 0x80000
_MOUNT_SETATTR, _AT_FDCWD, _AT_RECURSIVE, _READ_ONLY = 442, -100, 0x8000, 1
_CAPABILITIES_VERSION = 0x20080522
_TO_CHANGE_NAMESPACE = 1 << 21 | 1 << 18  # CAP_SYS_ADMIN and CAP_SYS_CHROOT.
_MOST_OVERLAYS = 16


def changed_in(folder: str, view: str) -> str:
    """Where the kernel keeps what the rank with this folder has written at a path."""
    return f"{folder}/mounted{view}"


def namespace_of(pid: int | str) -> str:
    return posix.readlink(f"/proc/{pid}/ns/mnt", dir_fd=MARK)


class _Namespace(NamedTuple):
    """Descriptors, which keep it alive."""

    name: str
    itself: int
    root: int
    tops: list[int]

    @staticmethod
    def current(tops: Iterable[str] = ()) -> _Namespace:
        root, *opened = (posix.open(path, os.O_PATH) for path in ("/", *tops))
        itself = posix.open("/proc/self/ns/mnt", os.O_RDONLY)
        return _Namespace(namespace_of("self"), itself, root, opened)

    def join(self) -> None:
        """The process must have one thread. It is left in the root folder."""
        call("setns", self.itself, _NEW_MOUNTS)
        posix.fchdir(self.root)
        posix.chroot(".")

    def close(self) -> None:
        for descriptor in (self.itself, self.root, *self.tops):
            posix.close(descriptor)


class Mounts:
    """Covers nothing until `enter` is called."""

    def __init__(self, folder: str) -> None:
        self.tops: list[str] = []
        self._folder = folder
        self._covered: tuple[str, ...] = ()
        self._bare: tuple[str, ...] = ()
        self._outside = ""
        self._is_root = True
        self._spares: dict[str, _Namespace] = {}

    def enter(
        self,
        places: Sequence[str],
        own: Sequence[str],
        fixed: Sequence[str],
        others: Sequence[str] = (),
    ) -> None:
        """Covers `places`, but for the folders that are `own`, and the read-only `fixed` ones.

        `others` are the folders of ranks that will be forked from this one. Their namespaces are
        made now, since Landlock allows no mount. The process must have one thread.
        """
        start = posix.getcwd()
        self._outside = _named(posix.open("/", os.O_PATH))
        self._is_root = _unshare()
        bare = [path for path in (*fixed, *own) if mode_of(path)]
        plain = _Namespace.current()
        for folder in others if _can_join(plain) else ():
            call("unshare", _NEW_MOUNTS)
            self._spares[folder] = _Namespace.current(_cover(folder, places, bare, own))
            plain.join()
        plain.close()
        self.tops = _cover(self._folder, places, bare, own)
        self._covered = tuple(f"{top}/" for top in self.tops)
        self._bare = tuple(f"{path}/" for path in bare)
        posix.chdir(start)
        self._keep_capabilities(_TO_CHANGE_NAMESPACE if self._spares else 0)

    def spare_folders(self) -> dict[str, str]:
        """By `namespace_of` the processes that will use them."""
        return {spare.name: folder for folder, spare in self._spares.items()}

    def spare_tops(self) -> list[str]:
        return [_named(top) for spare in self._spares.values() for top in spare.tops]

    def can_be_left(self) -> bool:
        return bool(self._spares) or not self._outside

    def settle(self, folder: str) -> None:
        """Goes on in the namespace of the rank with this folder, and lets go of the others."""
        self._folder = folder
        if folder in self._spares:
            start = posix.getcwd()
            self._keep_capabilities(_TO_CHANGE_NAMESPACE, in_effect=True)
            self._spares[folder].join()
            posix.chdir(start)
        while self._spares:
            self._spares.popitem()[1].close()
        self._keep_capabilities(0)

    def covers(self, view: str) -> bool:
        return view.startswith(self._covered) and not f"{view}/".startswith(self._bare)

    def mode_of_change(self, view: str) -> int:
        """0 unless the run has written or removed this path, or one below it."""
        return mode_of(changed_in(self._folder, view)) if self.covers(view) else 0

    def existed(self, path: str) -> bool:
        """Whether the path leads somewhere outside the run."""
        return exists(self._outside + path if self.covers(path) else path)

    def prepare_write(self, view: str, keep: bool) -> bool:
        if not self.covers(view):
            return False
        try:
            if mode := mode_of(view):
                if not stat.S_ISREG(mode) or (keep and self._is_large(view)):
                    return False
                flags = os.O_WRONLY if keep else os.O_WRONLY | os.O_TRUNC
                posix.close(posix.open(view, flags, dir_fd=MARK))
                return True
            make_folders(parent := os.path.dirname(view))
            # This copies the folder up, which fails for one of another user or group.
            posix.utime(parent, dir_fd=MARK)
            return posix.access(parent, os.W_OK, dir_fd=MARK)
        except OSError:
            return False

    def remove(self, view: str) -> bool:
        if not self.covers(view):
            return False
        with contextlib.suppress(OSError):
            (posix.rmdir if stat.S_ISDIR(mode_of(view)) else posix.unlink)(view, dir_fd=MARK)
        return not mode_of(view)

    def move(self, source: str, target: str) -> bool:
        if not (self.covers(source) and self.covers(target)) or self._is_large(source):
            return False
        try:
            make_folders(os.path.dirname(target))
            posix.rename(source, target, src_dir_fd=MARK, dst_dir_fd=MARK)
        except OSError:
            return False
        return True

    def show(self, view: str, real: str) -> None:
        """Lets native code find a file that lies elsewhere."""
        if not stat.S_ISDIR(mode_of(view)) and self.remove(view):
            with contextlib.suppress(OSError):
                make_folders(os.path.dirname(view))
                posix.symlink(real, view, dir_fd=MARK)

    def _is_large(self, view: str) -> bool:
        """The kernel would copy all of it."""
        is_users = mode_of(view) and not self.mode_of_change(view)
        return bool(is_users) and posix.lstat(view, dir_fd=MARK).st_size > COPY_LIMIT

    def _keep_capabilities(self, kept: int, in_effect: bool = False) -> None:
        """Of those that a user namespace gave."""
        if not self._is_root:
            sets = struct.pack("=6I", kept * in_effect, kept, 0, 0, 0, 0)
            call("capset", struct.pack("=Ii", _CAPABILITIES_VERSION, 0), sets)


def _cover(
    folder: str, places: Sequence[str], bare: Sequence[str], own: Sequence[str]
) -> list[str]:
    """Mounts the overlays of the rank with this folder, and returns where."""
    # All is opened first: the rank's folder may come to lie under an overlay.
    opened = {path: posix.open(path, os.O_PATH) for path in bare}
    layers = {top: _layers(folder, top, below) for top, below in _tops_of(places).items()}
    tops = []
    for top, descriptors in layers.items():
        options = "lowerdir={},upperdir={},workdir={}".format(*map(_named, descriptors))
        # Not every file system can lie under an overlay.
        with contextlib.suppress(OSError):
            _mount("overlay", top, 0, "overlay", f"{options},userxattr,volatile")
            tops.append(top)
        for descriptor in descriptors:
            posix.close(descriptor)
    for path, descriptor in opened.items():
        if path.startswith(tuple(f"{top}/" for top in tops)):
            _mount(_named(descriptor), path, _BIND | _RECURSIVE)
            if path not in own:
                _make_read_only(path)
        posix.close(descriptor)
    return tops


def _layers(folder: str, top: str, places: list[str]) -> list[int]:
    # One that a volatile overlay has used is refused, and a rank may start anew after all.
    upper, work = changed_in(folder, top), f"{folder}/work-{posix.getpid()}{top}"
    make_folders(work)
    # The kernel cannot copy up other users' folders, such as those above a home.
    for place in places:
        make_folders(changed_in(folder, place))
        while place.startswith(top):
            mode = stat.S_IMODE(mode_of(place)) | stat.S_IRWXU
            posix.chmod(changed_in(folder, place), mode)
            place = os.path.dirname(place)
    return [posix.open(path, os.O_PATH) for path in (top, upper, work)]


def _can_join(namespace: _Namespace) -> bool:
    """A container may take CAP_SYS_CHROOT from root."""
    try:
        namespace.join()
    except OSError:
        return False
    return True


def try_out(folder: str) -> None:
    """Raises `OSError` unless overlays work here. The process is of no further use."""
    make_folders(inner := f"{folder}/lower/inner")
    make_folders(rank := f"{folder}/rank")
    mounts = Mounts(rank)
    mounts.enter([f"{folder}/lower"], own=[rank], fixed=[os.path.dirname(os.__file__)])
    # This needs extended attributes, which some file systems lack.
    posix.rmdir(inner)
    posix.mkdir(inner)
    if not mounts.mode_of_change(inner):
        raise OSError("the temporary folder cannot hold an overlay")


def _unshare() -> bool:
    """Returns whether the user is root, who would lose rights in a user namespace."""
    user, group = os.geteuid(), os.getegid()
    call("unshare", _NEW_MOUNTS | (_NEW_USERS if user else 0))
    if user:
        maps = {"uid_map": f"{user} {user} 1", "setgroups": "deny", "gid_map": f"{group} {group} 1"}
        for name, text in maps.items():
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
    _mount("none", "/", _RECURSIVE | _FOLLOW_THE_HOST)
    return not user


def _tops_of(places: Iterable[str]) -> dict[str, list[str]]:
    """The places, by the highest folder above each with no mount below, which it would hide."""
    with open("/proc/self/mountinfo", "rb") as file:
        escaped = [line.split()[4] for line in file]
    points = [
        os.fsdecode(re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), point))
        for point in escaped
    ]
    tops: dict[str, list[str]] = {}
    for place in places:
        parts = place.split("/")
        above = ("/".join(parts[:count]) for count in range(2, len(parts) + 1))
        top = next((a for a in above if not any(p.startswith(f"{a}/") for p in points)), None)
        if top and (top in tops or len(tops) < _MOST_OVERLAYS):
            tops.setdefault(top, []).append(place)
    return tops


def _mount(source: str, target: str, flags: int, kind: str = "", options: str = "") -> None:
    call("mount", source.encode(), os.fsencode(target), kind.encode(), flags, options.encode())


def _make_read_only(path: str) -> None:
    change = struct.pack("=4Q", _READ_ONLY, 0, 0, 0)
    call(
        "syscall", _MOUNT_SETATTR, _AT_FDCWD, os.fsencode(path), _AT_RECURSIVE, change, len(change)
    )


def _named(descriptor: int) -> str:
    """A path may hold the commas and colons that separate a mount's options."""
    return f"/proc/self/fd/{descriptor}"
