"""Builds the C++ backend against the running torch, once for each torch build and compiler."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

from shardlens.jobs.validate.errors import Limit

SOURCES = Path(__file__).resolve().parents[4] / "backend"
TORCH = Path(torch.__file__).resolve().parent
INSTALL = (
    "install g++ 11 or later (Debian, Ubuntu: `apt install g++`; Fedora: `dnf install gcc-c++`; "
    "macOS: `xcode-select --install`), or set CXX to a C++20 compiler"
)


def library(cache: Path, on_build: Callable[[], None]) -> Path:
    """The backend's shared library; `on_build` is called first if it has to be waited for."""
    compiler = _find_compiler()
    flags = _flags()
    sources = sorted(SOURCES.glob("*.cpp"))
    path = cache / f"backend-{_fingerprint(compiler, flags)}.so"
    if path.exists():
        return path
    on_build()
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with path.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not path.exists():
                unfinished = path.with_suffix(f".{os.getpid()}.part")
                try:
                    _compile([*compiler, *flags, "-o", str(unfinished)], sources)
                    unfinished.replace(path)
                finally:
                    unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise Limit(
            f"the backend cannot be built in {cache}: {error.strerror}",
            "set XDG_CACHE_HOME to a folder that can be written",
        ) from error
    return path


def _find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for name, *arguments in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if found := shutil.which(name):
            return [found, *arguments]
    cause = f"CXX names {chosen[0]}, which was not found" if chosen else "none was found"
    raise Limit(f"validation needs a C++ compiler, and {cause}", INSTALL)


def _flags() -> list[str]:
    # The time goes into torch's kernels, so optimising would only make the first use slower.
    return [
        *("-std=c++20", "-O0", "-w", "-shared", "-fPIC", "-fvisibility=hidden"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        # conda keeps torch's headers with those of its other packages.
        *("-isystem", str(TORCH / "include"), "-idirafter", f"{sys.prefix}/include"),
        *("-x", "c++", "-", f"-L{TORCH / 'lib'}", "-ltorch_cpu", "-lc10"),
        f"-Wl,-rpath,{TORCH / 'lib'}",
    ]


def _fingerprint(compiler: list[str], flags: list[str]) -> str:
    """A library built for another torch would load, and then fail obscurely."""
    binaries = [Path(compiler[0]), *sorted((TORCH / "lib").glob("libtorch_cpu.*"))]
    stamps = [(file.stat().st_size, file.stat().st_mtime_ns) for file in binaries]
    build = (torch.__version__, torch.version.git_version, sys.platform, compiler, flags, stamps)
    digest = hashlib.sha256(repr(build).encode())
    for source in sorted([*SOURCES.glob("*.cpp"), *SOURCES.glob("*.h")]):
        digest.update(source.read_bytes())
    return digest.hexdigest()[:24]


def _compile(command: list[str], sources: list[Path]) -> None:
    """All sources make one translation unit, since torch's headers are most of the work."""
    unit = "".join(f'#include "backend/{source.name}"\n' for source in sources)
    result = subprocess.run(
        [*command, f"-I{SOURCES.parent}"],
        input=unit,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode != 0:
        lines = result.stderr.splitlines() or [f"exit status {result.returncode}"]
        cause = next((line for line in lines if "error" in line), lines[-1])
        raise Limit(f"{command[0]} could not build the backend: {cause}", INSTALL)
