"""Puts the libraries that ./dev installs within reach of the scripts."""

import importlib.metadata
import os
import sys

import pytest

from support.program import INSTALLED


@pytest.fixture(scope="module")
def library():
    """A function from a library's name to its version, which skips the test if there is none."""
    torch = ".".join(importlib.metadata.version("torch").split(".")[:2])
    folders = [str(INSTALLED / f"torch-{torch}"), str(INSTALLED / "common")]
    folders.append(str(INSTALLED / "trainers"))

    def version_of(name):
        for found in importlib.metadata.distributions(name=name, path=folders + sys.path):
            return tuple(map(int, found.version.split(".")[:2]))
        pytest.skip(f"{name} is not installed for torch {torch}; ./dev test python installs it")

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(folders), prepend=os.pathsep)
        yield version_of
