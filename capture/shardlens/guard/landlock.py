"""Linux's Landlock, by which a process gives up rights for itself and all that it starts."""

from __future__ import annotations

import os
import stat
import struct
import sys
from collections.abc import Iterable

from shardlens.guard.system_calls import call, forgo_new_privileges

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_ASK_VERSION = 1
_RULE_PATH_BENEATH = 1

# Rights, by the version of Landlock that brought them.
_FILE_RIGHTS = {1: 1 << 1, 3: 1 << 14}  # Write; truncate.
_FOLDER_RIGHTS = {1: 0b1_1111_1111 << 4, 2: 1 << 13}  # Remove and make entries; move and link.
_NETWORK_RIGHTS = {4: 1 << 1, 10: 1 << 3}  # Connect by TCP; connect and send by UDP.
_SCOPES = {6: 1 << 1}  # Signal processes outside the run.


def landlock_version() -> int:
    """0 when the kernel has no Landlock, or a container forbids it."""
    return max(0, _call(_CREATE_RULESET, 0, 0, _ASK_VERSION)) if sys.platform == "linux" else 0


def confine(writable: Iterable[str], allow_network: bool) -> bool:
    """Refuses all writes outside these files and folders. Returns whether the kernel will."""
    version = landlock_version()
    if not version:
        return False

    def known(rights: dict[int, int]) -> int:
        return sum(right for since, right in rights.items() if since <= version)

    on_files = known(_FILE_RIGHTS)
    on_folders = on_files | known(_FOLDER_RIGHTS)
    network = 0 if allow_network else known(_NETWORK_RIGHTS)
    handled = struct.pack("=QQQ", on_folders, network, known(_SCOPES))
    ruleset = _call(_CREATE_RULESET, handled, len(handled), 0)
    if ruleset < 0:
        return False
    try:
        for path in filter(os.path.exists, writable):
            place = os.open(path, os.O_PATH)
            rights = on_folders if stat.S_ISDIR(os.fstat(place).st_mode) else on_files
            _call(_ADD_RULE, ruleset, _RULE_PATH_BENEATH, struct.pack("=Qi", rights, place), 0)
            os.close(place)
        forgo_new_privileges()
        return _call(_RESTRICT_SELF, ruleset, 0) == 0
    finally:
        os.close(ruleset)


def _call(*arguments: int | bytes) -> int:
    try:
        return call("syscall", *arguments)
    except OSError:
        return -1
