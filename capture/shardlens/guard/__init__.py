"""Keeps a run from changing the user's files or using the network (docs/safety.md).

Python's own calls are redirected to an overlay, so that scripts keep working. Native code and
programs get the kernel's overlay where there can be one, and Landlock refuses what is left. Through
seccomp the supervisor sees what they read, and stops what Landlock cannot.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Sequence

from shardlens.guard import (
    bytecode,
    files,
    hooks,
    imports,
    landlock,
    libraries,
    native_calls,
    native_code,
    network,
    subprocesses,
)
from shardlens.guard.divergence import diverge, may_diverge, on_divergence
from shardlens.guard.imports import is_library, library_files
from shardlens.guard.journal import Notes
from shardlens.guard.kernel import Kernel, examine
from shardlens.guard.libraries import save_as_holes
from shardlens.guard.mounts import Mounts
from shardlens.guard.native_calls import NativeCalls, remove_all
from shardlens.guard.other_ranks import Clock, OtherRanks, folder_of
from shardlens.guard.overlay import Overlay, is_special
from shardlens.guard.report import Report
from shardlens.guard.variables import UNTRACEABLE, variables
from shardlens.request import Request

__all__ = [
    "UNTRACEABLE",
    "NativeCalls",
    "Report",
    "begin_run",
    "can_change_rank",
    "diverge",
    "examine_kernel",
    "install",
    "known_changes",
    "learn_changes",
    "library_files",
    "may_diverge",
    "on_divergence",
    "prepare",
    "remove_all",
    "save_as_holes",
    "settle_rank",
]

# Libraries that would retry for minutes, or raise, when they find no network.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled"}
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_DEVICES = ("null", "zero", "full", "tty", "ptmx", "pts", "shm")
_GPU_DEVICES = ("nvidia", "infiniband", "gdrdrv", "dri", "dxg", "kfd")

_kernel = Kernel()
_scratch: str | None = None
_other_ranks: OtherRanks | None = None
_pid = 0


def prepare() -> None:
    """Call before importing libraries, which keep references to what the guard must replace."""
    hooks.plant()
    bytecode.install()
    variables.plant()


def examine_kernel(folder: str) -> Kernel:
    """Decides how the runs will be guarded. Leaves files in `folder`."""
    global _kernel
    _kernel = examine(folder)
    return _kernel


def begin_run(request: Request, scratch: str) -> Report:
    """Names the folder that the ranks of a run share."""
    global _scratch
    _scratch = scratch
    temporary = os.path.join(scratch, f"tmp-{request.attempt}")
    os.makedirs(temporary, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    for name in _COMPILER_CACHES:
        os.environ[name] = os.path.join(temporary, name.lower())
    return Report(request, scratch, _kernel)


def known_changes() -> Clock:
    """The changes to files that this rank has made or seen, to go with a collective."""
    return _other_ranks.clock() if _other_ranks else {}


def learn_changes(clock: Clock) -> None:
    """Shows this rank the changes that came with a collective."""
    if _other_ranks:
        _other_ranks.advance(clock)


def can_change_rank() -> bool:
    """Whether a fork of this process may go on as another rank."""
    return _other_ranks is not None and _other_ranks.can_become_another()


def settle_rank(rank: int) -> None:
    """For a process that has stood for several ranks, or a fork of it."""
    global _pid
    assert _other_ranks
    _pid = os.getpid()
    _other_ranks.become(rank)


def install(
    request: Request, supervisor: int, import_folders: list[str], siblings: Sequence[int] = ()
) -> None:
    """Guards this process and all that it starts, for good. Call it once, before any thread.

    `supervisor` is a socket to its `NativeCalls`. `siblings` are the ranks that it may fork.
    """
    global _other_ranks, _pid
    _pid = os.getpid()
    if _scratch is None:
        raise RuntimeError("guard.begin_run has not been called")
    scratch = _scratch
    validating = request.job == "validated_rank"
    own_folders = [scratch]
    if validating and "cache" in request.options:
        own_folders.append(os.path.realpath(request.options["cache"]))
    writable = [*own_folders, bytecode.FOLDER, *(f"/dev/{name}" for name in _DEVICES)]
    if validating and request.options.get("device") == "cuda":
        writable += [f"/dev/{name}" for name in os.listdir("/dev") if name.startswith(_GPU_DEVICES)]
        writable.append("/proc/self")
    real_ranks = validating and request.options.get("backend") in ("gloo", "nccl")
    may_connect = request.allow_network or real_ranks

    folder, *others = (folder_of(scratch, request.attempt, r) for r in (request.rank, *siblings))
    for each in (folder, *others):
        os.makedirs(each, exist_ok=True)
    mounts = Mounts(folder)
    if _kernel.namespaces:
        # A library that the loader finds again through an overlay would be loaded twice.
        fixed = list(map(os.path.realpath, imports.package_folders()))
        mounts.enter(_places(request, may_connect), [*own_folders, bytecode.FOLDER], fixed, others)
    confined = landlock.confine([*writable, *mounts.tops, *mounts.spare_tops()], may_connect)
    if _kernel.seccomp:
        native_calls.report_to(supervisor, folder, mounts, notes_inputs=not validating)

    notes = variables.notes = Notes(scratch)
    if request.rank == min(request.ranks, default=request.rank):
        imports.note_shadows(notes, [path for path in import_folders if not is_library(path)])
    overlay = Overlay(scratch, folder, own_folders, mounts)
    _other_ranks = OtherRanks(overlay, scratch, request)
    redirected = files.Files(overlay, notes, _other_ranks)
    redirected.install()
    imports.install(overlay, notes, libraries.install(redirected))
    subprocesses.install(redirected, notes, confined, lambda: os.getpid() == _pid)
    network.install(notes, scratch, request.allow_network)
    native_code.install(notes)
    if not _kernel.seccomp:
        native_code.audit_opens(redirected)
    if not request.allow_network:
        os.environ.update(_OFFLINE)


def _places(request: Request, may_connect: bool) -> list[str]:
    """The folders in which the script is likely to write. To touch all could start automounts."""
    paths = [request.cwd, *request.roots, os.path.expanduser("~")]
    # Sockets and NCCL's shared memory do not reach through an overlay.
    paths += [] if may_connect else ["/tmp", "/var/tmp", "/dev/shm"]
    for text in (*request.args, *request.env.values()):
        paths += re.findall(r"(?:^|[=:,])(/[^:,]+)", text)
    places = []
    for path in map(os.path.realpath, paths):
        while not os.path.isdir(path):
            path = os.path.dirname(path)
        if path != "/" and not is_special(f"{path}/"):
            places.append(path)
    return places
