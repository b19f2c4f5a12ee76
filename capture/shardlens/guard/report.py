"""Tells the server what the guard did, and what the run depended on."""

from __future__ import annotations

import os
import posix
import re
import stat
import sys
from typing import Any

from shardlens.guard.imports import is_library, module_files
from shardlens.guard.journal import Journal, Notes
from shardlens.guard.kernel import Kernel
from shardlens.guard.native_code import has_unknown_extension
from shardlens.guard.network import REFUSAL
from shardlens.guard.other_ranks import folder_of
from shardlens.guard.subprocesses import EXEC_REFUSAL
from shardlens.guard.unwatched import exists, mode_of
from shardlens.guard.variables import variables
from shardlens.request import Record, Request

MAX_FACTS = 100  # Of each kind.
_ACTIONS = ("write", "remove", "subprocess", "network")
_OFFLINE = re.compile(
    rf"{REFUSAL}|OfflineModeIsEnabled|LocalEntryNotFoundError|couldn't connect to 'https"
)
_REFUSED = re.compile(
    r"permission denied|operation not permitted|read-only file system|readonly database",
    re.IGNORECASE,
)
_MACHINE = re.compile(
    r"No space left on device|Disk quota exceeded|disk is full|Too many open files in system"
    r"|Input/output error|Stale file handle|(Cannot|can't) allocate memory|can't start new thread"
    r"|\bMemoryError"
)
_LEAST_ROOM = 1 << 20
_MISSING = re.compile(r"FileNotFoundError|no such file|not exist", re.IGNORECASE)
# The system's own words, which Python always follows with the path.
_NATIVE_MISSING = re.compile(r"No such file or directory(?!: b?['\"])")
_ALLOW_NETWORK = "set `allow-network = true` for this target, or give it arguments that need none"
_SKIP_IT = "give the target `args` or `env` with which the script leaves this out"


class Report:
    def __init__(self, request: Request, scratch: str, kernel: Kernel) -> None:
        self.request = request
        self._kernel = kernel
        self._scratch = scratch
        self._notes = Notes(scratch)
        self._modules_before = set(sys.modules)
        self._sources: set[str] = set()
        self._to_blame = False
        self._machine_failed = False

    def amend(self, records: list[Record]) -> list[Record]:
        """Adds the guard's facts before the trace's end, and takes the blame that is its own."""
        if not any(record[0] in ("fact", "file", "end") for record in records):
            return records
        amended: list[Record] = []
        for record in records:
            if record[0] == "fact" and record[1].get("kind") == "exception":
                record = ["fact", self._reconsider(record[1])]
            elif record[0] == "fact" and record[1].get("kind") == "limit":
                self._machine_failed |= bool(_MACHINE.search(record[1].get("message", "")))
            elif record[0] == "file":
                self._sources.add(record[1]["path"])
            elif record[0] == "end":
                amended += [["fact", fact] for fact in self._facts()]
                record = ["end", "stopped"] if self._to_blame else record
            amended.append(record)
        return amended

    def inputs(self) -> dict[str, Any]:
        """The fields of the `inputs` message."""
        new = {name: module for name, module in list(sys.modules.items()) if self._is_new(name)}
        missing = self._notes.subjects("missing")
        files = set(module_files(list(new.values()))).difference(missing)
        imported = sorted(p for p in files if exists(p) and not p.startswith(self._scratch))
        is_native = bool(self._notes.subjects("native")) or has_unknown_extension(new)
        is_known = not self._notes.subjects("untracked") and (self._kernel.seccomp or not is_native)
        wholes = {*self._notes.subjects("environment"), *(["most"] if is_native else [])}
        return {
            "found": list(dict.fromkeys(self._notes.subjects("read", "found") + imported)),
            "listed": self._notes.subjects("listed"),
            "searched": self._notes.subjects("searched"),
            "missing": missing,
            "variables": sorted({*variables.before_the_run, *self._notes.subjects("variable")}),
            "environment": sorted(wholes),
            "complete": is_known and not self._machine_failed and not self._is_disk_full(),
        }

    def _is_disk_full(self) -> bool:
        disk = posix.statvfs(self._scratch)
        has_no_files = disk.f_files and not disk.f_favail
        return bool(disk.f_blocks and (disk.f_bavail * disk.f_frsize < _LEAST_ROOM or has_no_files))

    def _is_new(self, name: str) -> bool:
        return name not in self._modules_before and not name.startswith("shardlens.")

    def _facts(self) -> list[dict[str, Any]]:
        guarded = [
            {"kind": "guarded", "action": action, "target": target}
            for action in _ACTIONS
            for target in self._notes.subjects(action)[:MAX_FACTS]
        ]
        data = [
            path
            for path in self._notes.subjects("read", "listed")
            if path not in self._sources and path != self.request.script and not is_library(path)
        ]
        return guarded + [{"kind": "dependency", "path": path} for path in data[:MAX_FACTS]]

    def _reconsider(self, fact: dict[str, Any]) -> dict[str, Any]:
        problem = f"{fact.get('type')}: {fact.get('message')}".strip()
        explanation = self._explain(problem, str(fact.get("traceback")))
        if not explanation:
            return fact
        self._to_blame = True
        cause, way_out = explanation
        message = f"{cause} ({problem.splitlines()[0]})"
        place = {key: fact[key] for key in ("frame",) if key in fact}
        return {"kind": "limit", "message": message, "help": way_out, **place}

    def _explain(self, problem: str, traceback: str) -> tuple[str, str] | None:
        is_full = self._is_disk_full()
        if is_full or _MACHINE.search(problem):
            self._machine_failed = True
            if is_full or "space" in problem or "quota" in problem:
                folder = os.path.dirname(os.path.dirname(self._scratch))
                return f"{folder} has no room for what the run writes", "free some, or set TMPDIR"
            return "this machine failed the run", "try again; the script is not at fault"
        if EXEC_REFUSAL in problem:
            return "the script starts another program", "make that program's script the target"
        if not self.request.allow_network and _OFFLINE.search(problem + traceback):
            return "the script needs the network, which is off in a simulated run", _ALLOW_NETWORK
        if _REFUSED.search(problem) and (self._kernel.landlock or self._kernel.seccomp):
            return "a simulated run may not change anything outside itself", _SKIP_IT
        commands = self._notes.subjects("subprocess")
        if commands and (_MISSING.search(problem) or "CalledProcessError" in problem):
            cause = f"the script needs what `{commands[-1]}` was not allowed to do"
            return cause, "run that command yourself once, or " + _SKIP_IT
        scratch = folder_of(self._scratch, self.request.attempt, self.request.rank)
        if (_MISSING.search(problem) or "CalledProcessError" in problem) and any(
            _may_lack(problem, path, scratch) for path in _written_in(scratch)
        ):
            return "native code does not see all that a run writes", _SKIP_IT
        return None


def _written_in(scratch: str) -> list[str]:
    """What a run wrote and has not removed."""
    changes = Journal(f"{scratch}/changes").read_new()
    paths = [change[-1] for change in changes if change[0] in ("write", "move")]
    return [path for path in paths if exists(f"{scratch}/files{path}")]


def _may_lack(problem: str, path: str, scratch: str) -> bool:
    """Whether the problem may be that `path`, which the run wrote, was not found."""
    name = rf"(?<![\w.-]){re.escape(os.path.basename(path))}"
    if re.search(rf"{name}(?![\w./-])", problem):
        return True
    if not _NATIVE_MISSING.search(problem) or not stat.S_ISDIR(mode_of(f"{scratch}/files{path}")):
        return False
    # Native code could not create a file in the new folder. Some does not say which.
    return f"{os.path.basename(path)}/" in problem or not re.search(r"\w[./]\w", problem)
