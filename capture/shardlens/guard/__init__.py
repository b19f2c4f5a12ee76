"""Keeps a run from changing the user's files or using the network (docs/safety.md).

Python's own calls are redirected to an overlay, so that scripts keep working. Landlock refuses
what is left: native code and subprocesses.
"""

from __future__ import annotations

import os
import tempfile

from shardlens.guard import (
    bytecode,
    files,
    hooks,
    imports,
    landlock,
    libraries,
    network,
    subprocesses,
)
from shardlens.guard.imports import library_files
from shardlens.guard.journal import Notes
from shardlens.guard.landlock import landlock_version
from shardlens.guard.libraries import save_as_holes
from shardlens.guard.other_ranks import Clock, OtherRanks, folder_of
from shardlens.guard.overlay import Overlay
from shardlens.guard.report import Report
from shardlens.request import Request

__all__ = [
    "Report",
    "begin_run",
    "install",
    "known_changes",
    "landlock_version",
    "learn_changes",
    "library_files",
    "prepare",
    "save_as_holes",
]

# Libraries that would retry for minutes, or raise, when they find no network.
_OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled"}
_COMPILER_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")
_DEVICES = ("null", "zero", "full", "tty", "ptmx", "pts", "shm")
_GPU_DEVICES = ("nvidia", "infiniband", "gdrdrv", "dri", "dxg", "kfd")

_scratch: str | None = None
_other_ranks: OtherRanks | None = None


def prepare() -> None:
    """Call before importing libraries, which keep references to what the guard must replace."""
    hooks.plant()
    bytecode.install()


def begin_run(request: Request, scratch: str) -> Report:
    """Names the folder that the ranks of a run share."""
    global _scratch
    _scratch = scratch
    temporary = os.path.join(scratch, f"tmp-{request.attempt}")
    os.makedirs(temporary, exist_ok=True)
    os.environ["TMPDIR"] = tempfile.tempdir = temporary
    for name in _COMPILER_CACHES:
        os.environ[name] = os.path.join(temporary, name.lower())
    return Report(request, scratch)


def known_changes() -> Clock:
    """The changes to files that this rank has made or seen, to go with a collective."""
    return _other_ranks.clock() if _other_ranks else {}


def learn_changes(clock: Clock) -> None:
    """Shows this rank the changes that came with a collective."""
    if _other_ranks:
        _other_ranks.advance(clock)


def install(request: Request) -> None:
    """Guards this process and all that it starts, for good. Call it once, before any thread."""
    global _other_ranks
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
    confined = landlock.confine(writable, allow_network=request.allow_network or real_ranks)

    notes = Notes(scratch)
    folder = folder_of(scratch, request.attempt, request.rank)
    os.makedirs(folder, exist_ok=True)
    overlay = Overlay(scratch, folder, own_folders)
    _other_ranks = OtherRanks(overlay, scratch, request)
    redirected = files.Files(overlay, notes, _other_ranks)
    redirected.install()
    imports.install(overlay, notes, libraries.install(redirected))
    subprocesses.install(redirected, notes, confined)
    network.install(notes, scratch, request.allow_network)
    if not request.allow_network:
        os.environ.update(_OFFLINE)
