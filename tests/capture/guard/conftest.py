import pytest

from support.program import write_files
from support.worker import Worker, light_worker, snapshot


@pytest.fixture(scope="package")
def confined(tmp_path_factory):
    with Worker(**light_worker(tmp_path_factory.mktemp("confined"))) as worker:
        if worker.greeting["landlock"] < 4:
            pytest.skip("needs the Landlock of Linux 6.7 or newer")
        yield worker


@pytest.fixture(scope="package")
def unconfined(tmp_path_factory):
    """As on a kernel without Landlock: only Python's redirection protects the files."""
    with Worker(**light_worker(tmp_path_factory.mktemp("unconfined"), landlock=False)) as worker:
        yield worker


@pytest.fixture
def project(tmp_path):
    """A folder with files, all of which must be as they were when the test ends."""
    folder = tmp_path / "project"
    write_files(folder, {"a": "old a", "b/a": "old b/a", "b/c/a": "old b/c/a", "run.log": "one\n"})
    (folder / "link").symlink_to("b")
    before = snapshot(folder)
    yield folder
    assert snapshot(folder) == before
