"""The memory of forks that share their pages."""

import subprocess
import sys

import pytest

from shardlens.worker import memory, processes

MIB = 1 << 20
FORKS = """
import os, sys
shared = bytearray(b"x") * (100 << 20)
reading, writing = os.pipe()
for _ in range(3):
    if not os.fork():
        os.close(writing)
        os._exit(len(os.read(reading, 1)))
print(flush=True)
for line in sys.stdin:
    exec(line)
    print(flush=True)
"""


@pytest.fixture
def forks():
    """A gauge of four processes that share 100 MiB, and what runs a statement in the first."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKS], text=True, **pipes) as process:

        def run(statement):
            print(statement, file=process.stdin, flush=True)
            process.stdout.readline()

        process.stdout.readline()
        yield memory.MemoryGauge((process.pid,)), run


def test_shared_pages_count_once_and_are_seldom_read(forks, monkeypatch):
    monkeypatch.setattr(memory, "_REST_FACTOR", 1e9)
    monkeypatch.setattr(memory, "_LONGEST_REST_SECONDS", 1e9)
    paths, read = [], processes.read
    monkeypatch.setattr(processes, "read", lambda path: paths.append(path) or read(path))
    gauge, run = forks
    assert not any(gauge.exceeds(170 * MIB) for _ in range(10))
    assert sum(path.endswith("smaps_rollup") for path in paths) == 4
    run("own = b'y' * (100 << 20)")
    assert gauge.exceeds(170 * MIB)


def test_a_write_to_shared_pages_counts_once_the_reading_is_old(forks, monkeypatch):
    monkeypatch.setattr(memory, "_REST_FACTOR", 1e9)
    monkeypatch.setattr(memory, "_LONGEST_REST_SECONDS", 0)
    gauge, run = forks
    assert not gauge.exceeds(170 * MIB)
    run("shared[::4096] = b'y' * (100 << 8)")
    assert gauge.exceeds(170 * MIB)
