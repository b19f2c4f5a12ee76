"""Runs clang-tidy on all C++ files in parallel, but not on those unchanged since they passed.

Usage: tidy.py BUILD_FOLDER [FILE...]
"""

import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
PASSED = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardlens-tidy"
BACKEND = ROOT / "capture" / "backend"
OWN_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)
KEPT_FLAG = re.compile(r"-(I|D|std=|isystem)")


def main() -> int:
    build = Path(sys.argv[1]).resolve()
    flags = compile_flags(build)
    chosen = [Path(name).resolve() for name in sys.argv[2:]] or list(flags)
    PASSED.mkdir(parents=True, exist_ok=True)
    due = [source for source in chosen if not stamp(source, flags[source]).exists()]
    print(f"checking {len(due)} files; {len(chosen) - len(due)} are unchanged", flush=True)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(pool.map(lambda source: check(source, flags[source]), due))
    return 0 if all(passed) else 1


def compile_flags(build: Path) -> dict[Path, list[str]]:
    """The flags of each file to check, without those that only g++ knows."""
    flags = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        source = Path(entry["file"]).resolve()
        is_generated = source.is_relative_to(ROOT / "build") and source.parent.name != "unity"
        if is_generated or source == ROOT / "tests" / "support" / "main.cpp":
            continue
        words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        flags[source] = [word for word in words if KEPT_FLAG.match(word)]
        if "catch2/catch.hpp" in text_of(source):
            flags[source] += as_module(ROOT / "tests" / "support" / "precompiled.h", build)
    torch = importlib.util.find_spec("torch")
    assert torch is not None and torch.origin is not None
    for source in sorted(BACKEND.rglob("*.cpp")):
        flags[source] = ["-std=c++20", f"-I{BACKEND}", f"-I{BACKEND.parent}"]
        flags[source].append(f"-isystem{Path(torch.origin).with_name('include')}")
    return flags


@functools.cache
def as_module(header: Path, build: Path) -> list[str]:
    """clang-tidy cannot precompile a header, but it builds and caches a module, to the same end."""
    module_map = build / "precompiled.modulemap"
    quoted = json.dumps(str(header), ensure_ascii=False)
    module_map.write_text(f"module precompiled [system] {{ header {quoted} export * }}\n")
    return [
        "-fmodules",
        "-fno-implicit-module-maps",
        f"-fmodule-map-file={module_map}",
        f"-fmodules-cache-path={build / 'modules'}",
        f"-include{header}",
    ]


def check(source: Path, flags: list[str]) -> bool:
    result = subprocess.run(
        [CLANG_TIDY, "--quiet", source, "--", *flags], capture_output=True, text=True
    )
    if result.returncode == 0:
        stamp(source, flags).touch()
    else:
        print(result.stdout or result.stderr, flush=True)
    return result.returncode == 0


def stamp(source: Path, flags: list[str]) -> Path:
    """A file named after all that the verdict depends on, wherever the checkout lies."""
    digest = hashlib.sha256(importlib.metadata.version("clang-tidy").encode())
    digest.update(" ".join([str(source), *flags]).replace(str(ROOT), "").encode())
    files = {ROOT / ".clang-tidy"}
    add_with_headers(source, files)
    for file in sorted(files):
        digest.update(text_of(file).encode())
    return PASSED / digest.hexdigest()


def add_with_headers(file: Path, files: set[Path]) -> None:
    if file in files or not file.is_file():
        return
    files.add(file)
    for name in OWN_INCLUDE.findall(text_of(file)):
        for folder in (ROOT, file.parent, BACKEND, BACKEND.parent):
            add_with_headers(folder / name, files)


@functools.cache
def text_of(file: Path) -> str:
    return file.read_text(encoding="utf-8")


if __name__ == "__main__":
    sys.exit(main())
