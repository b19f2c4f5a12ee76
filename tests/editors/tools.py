"""What the tests of both editors share: the programs, the project, and waiting."""

import os
import shutil
import time
from pathlib import Path

import pytest

from support.program import REPOSITORY, commit_all

TOOLS = REPOSITORY / "build" / "tools"
SCRIPT = Path(__file__).parent / "project" / "train.py"
PIPELINE = SCRIPT.with_name("pipeline.py")
PATIENCE = 180  # Seconds, for a capture on a busy machine.


def tool(name, environment="editors"):
    """A program that `./dev test editors` installs. Only CI insists on it."""
    found = shutil.which(name, path=TOOLS / environment / "bin" if environment else None)
    if not found:
        reason = f"{name} is missing: `./dev test editors` installs it, with micromamba"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    return Path(found)


def new_project(folder):
    """A checkout with the scripts and no configuration."""
    shutil.copytree(SCRIPT.parent, folder)
    commit_all(folder, "Start")
    return folder


def add_pipeline(project):
    """Makes the second script a target: two stages, each on two ranks."""
    configuration = project / "shardlens.toml"
    table = '\n[[target]]\nname = "stages"\nscript = "pipeline.py"\nworld-size = 4\n'
    if table not in configuration.read_text():
        configuration.write_text(configuration.read_text() + table)


def own_cache(folder):
    """It holds no backend, so a validation has to build one and lasts until it is cancelled."""
    return {"XDG_CACHE_HOME": str(folder / "cache")}


def place_of(text, script=SCRIPT):
    """The line and column, from 1, of the first `text` in the script."""
    before, found, _ = script.read_text().partition(text)
    assert found, text
    return before.count("\n") + 1, len(before.rpartition("\n")[2]) + 1


def eventually(read, accept=bool, seconds=PATIENCE):
    """Returns the first result of `read` that is accepted."""
    deadline = time.monotonic() + seconds
    while not accept(value := read()):
        assert time.monotonic() < deadline, f"gave up waiting; the last value was {value!r}"
        time.sleep(0.2)
    return value


def showing(read, text, seconds=PATIENCE):
    """Waits until the result of `read` contains `text`."""
    return eventually(read, lambda value: text in value, seconds)
