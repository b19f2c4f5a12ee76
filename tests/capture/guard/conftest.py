import os
import shutil

import pytest

from support.program import write_files
from support.worker import Worker, light_worker, snapshot

# Root's files stay its own, so the tests' folders can be reached, but all its privileges go.
AS_ORDINARY_USER = ("unshare", "--map-user=1000", "--map-group=1000")


def start(factory, through=(), **kernel):
    with Worker(**light_worker(factory.mktemp("worker"), **kernel), through=through) as worker:
        if kernel.get("landlock") != 0 and worker.greeting["landlock"] < kernel.get("landlock", 4):
            pytest.skip("needs the Landlock of Linux 6.7 or newer")
        if kernel.get("namespaces", True) and not worker.greeting["namespaces"]:
            pytest.skip("needs mount namespaces")
        yield worker


@pytest.fixture(scope="package")
def mounted(tmp_path_factory):
    yield from start(tmp_path_factory)


@pytest.fixture(scope="package")
def confined(tmp_path_factory):
    """As where mount namespaces are forbidden."""
    yield from start(tmp_path_factory, namespaces=False)


def start_as_user(factory, **kernel):
    if os.geteuid():
        yield from start(factory, **kernel)
    elif not shutil.which("unshare") or os.spawnlp(os.P_WAIT, "unshare", *AS_ORDINARY_USER, "true"):
        pytest.skip("needs user namespaces")
    else:
        yield from start(factory, AS_ORDINARY_USER, **kernel)


@pytest.fixture(scope="package")
def mounted_as_user(tmp_path_factory):
    yield from start_as_user(tmp_path_factory)


@pytest.fixture(scope="package")
def confined_as_user(tmp_path_factory):
    yield from start_as_user(tmp_path_factory, namespaces=False)


@pytest.fixture(scope="package")
def first_landlock(tmp_path_factory):
    """As on Linux 5.13 to 5.18, which let nothing move between folders."""
    yield from start(tmp_path_factory, landlock=1, namespaces=False)


@pytest.fixture(scope="package")
def mounted_on_first_landlock(tmp_path_factory):
    yield from start(tmp_path_factory, landlock=1)


@pytest.fixture(scope="package")
def unconfined(tmp_path_factory):
    """As on an old kernel: only Python's redirection protects the files."""
    yield from start(tmp_path_factory, landlock=0, namespaces=False, seccomp=False)


@pytest.fixture
def guarded(request):
    """The worker that an indirect parameter names."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def project(tmp_path):
    """A folder with files, all of which must be as they were when the test ends."""
    folder = tmp_path / "project"
    write_files(folder, {"a": "old a", "b/a": "old b/a", "b/c/a": "old b/c/a", "run.log": "one\n"})
    (folder / "link").symlink_to("b")
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before
