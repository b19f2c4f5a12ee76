"""In the supervisor: judges the calls on files that pass Python's guard by, and notes them.

It sees the files as they are outside the run.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import posix
import select
import shutil
import socket
import stat

from shardlens.guard import bytecode, seccomp
from shardlens.guard.copies import COPY_LIMIT
from shardlens.guard.journal import Journal, Notes
from shardlens.guard.mounts import Mounts, changed_in, namespace_of
from shardlens.guard.unwatched import exists, mode_of

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_SHARED_MEMORY = "/dev/shm/"
_SYSTEM = ("/etc/", "/usr/", "/lib/", "/lib64/")


def report_to(supervisor: int, folder: str, mounts: Mounts, notes_inputs: bool) -> None:
    """In a rank: from now on, the `NativeCalls` at the other end of a socket get its calls."""
    message = json.dumps([folder, mounts.spare_folders(), mounts.tops, notes_inputs]).encode()
    listener = seccomp.watch(looks=notes_inputs)
    with socket.socket(fileno=supervisor) as link:
        socket.send_fds(link, [message], [listener])
    posix.close(listener)


def changes_of(folder: str) -> Journal:
    """The paths that such calls of a rank have changed in its mounts."""
    return Journal(f"{folder}/native-changes")


class NativeCalls:
    """Those of one rank and all that it forks. `descriptor` is readable when one waits."""

    def __init__(self, descriptor: int, scratch: str, in_shared_memory: set[str]) -> None:
        """`in_shared_memory` gets what the run creates there, for `remove_all`."""
        self.descriptor = descriptor
        self._scratch = scratch
        self._created = in_shared_memory
        self._notes = Notes(scratch)
        self._first_folder = ""
        self._other_folders: dict[str, str] = {}
        """Those of the ranks that it forks, by their mount namespaces."""
        self._folder = ""
        """That of the rank whose call is being judged."""
        self._tops: tuple[str, ...] = ()
        self._notes_inputs = False
        self._poller = select.poll()
        self._poller.register(descriptor, select.POLLIN)

    def read(self, _: int) -> bytes | None:
        """Returns b"" once no call can follow."""
        if not self._first_folder:
            return self._take_listener()
        events = sum(event for _, event in self._poller.poll(0))
        if events & select.POLLIN and (call := seccomp.receive(self.descriptor)):
            try:
                error = self._judge(call)
            except OSError as failure:  # The scratch disk is full.
                error = failure.errno
            seccomp.answer(self.descriptor, call, error)
        return b"" if events == select.POLLHUP else None

    def _take_listener(self) -> bytes | None:
        with socket.socket(fileno=os.dup(self.descriptor)) as link:
            message, listeners, *_ = socket.recv_fds(link, 1 << 16, 1)
        if not listeners:
            return b""
        self._first_folder, self._other_folders, tops, self._notes_inputs = json.loads(message)
        self._tops = tuple(f"{top}/" for top in tops)
        os.dup2(listeners[0], self.descriptor, inheritable=False)
        os.close(listeners[0])
        return None

    def _judge(self, call: seccomp.Call) -> int | None:
        if call.kind == "unknown":
            self._notes.add("untracked")
            return None
        path = call.paths[0]
        if not path.startswith("/"):
            return None
        namespace = namespace_of(call.pid) if self._other_folders else ""
        self._folder = self._other_folders.get(namespace, self._first_folder)
        if call.kind == "attribute":
            # Landlock lets these pass, and an overlay would copy all that `chmod -R` reaches.
            return None if self._is_own(path) else 0
        if call.kind == "look" or (call.kind == "open" and not call.flags & _WRITING):
            is_opened = call.kind == "open" and not call.flags & os.O_PATH
            kind = "listed" if call.flags & os.O_DIRECTORY else "read"
            self._note_input(kind if is_opened else "found", path)
            return None
        keeps = call.kind in ("truncate", "move", "link")
        keeps |= call.kind == "open" and not call.flags & os.O_TRUNC
        if call.kind != "open" or keeps:
            self._note_input("found", path)
        real = [self._resolved(each, follow=call.kind == "open") for each in call.paths]
        if keeps and self._is_large(real[0]):
            return errno.EACCES
        return next(filter(None, map(self._change, real)), None)

    def _change(self, path: str) -> int | None:
        if path.startswith((f"{self._scratch}/", f"{bytecode.FOLDER}/")):
            return None
        if path.startswith(self._tops):
            changes_of(self._folder).append(path)
        elif path.startswith(_SHARED_MEMORY):
            # Landlock must allow all of this folder, since locks and queues are created there.
            entry = _SHARED_MEMORY + path.removeprefix(_SHARED_MEMORY).partition("/")[0]
            if entry not in self._created and mode_of(entry):
                return errno.EACCES
            self._created.add(entry)
        return None

    def _note_input(self, kind: str, path: str) -> None:
        if not self._notes_inputs or "/__pycache__/" in path or path in self._created:
            return
        if path.startswith(self._tops) and stat.S_ISREG(mode_of(changed_in(self._folder, path))):
            return
        if path.startswith(_SYSTEM) and kind == "read":
            kind = "found"
        self._notes.add_input(kind if exists(path) else "missing", path)

    def _is_own(self, path: str) -> bool:
        real = os.path.realpath(path)
        own = tuple(f"{folder}/" for folder in (self._scratch, *self._created))
        changed = os.path.realpath(changed_in(self._folder, real))
        return any(f"{each}/".startswith(own) and exists(each) for each in (real, changed))

    def _is_large(self, path: str) -> bool:
        """Whether an overlay would copy much."""
        is_users = path.startswith(self._tops) and exists(path) and not self._is_own(path)
        return is_users and posix.stat(path).st_size > COPY_LIMIT

    @staticmethod
    def _resolved(path: str, follow: bool) -> str:
        folder, name = os.path.split(path.rstrip("/"))
        return os.path.realpath(path) if follow else os.path.join(os.path.realpath(folder), name)


def remove_all(in_shared_memory: set[str]) -> None:
    for path in in_shared_memory:
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.unlink(path)
