"""Runs scripts on real Gloo ranks, forked after one import of torch. Prints which of them end.

python gloo_ranks.py SCRIPT:WORLD_SIZE...
"""

import json
import os
import runpy
import signal
import sys
from pathlib import Path

import torch.distributed  # noqa: F401

AT_ONCE = 4  # Ranks that hang take no time.
KILLED_AFTER_SECONDS = 60


def run_rank(script, rank, size, outcome):
    """It stays until the others are done, since its exit would break their connections."""
    signal.alarm(KILLED_AFTER_SECONDS)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    place = Path(script).with_suffix(".store").absolute().as_uri()
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size), MEETING_PLACE=place)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    try:
        kept = runpy.run_path(script, run_name="__main__")  # noqa: F841
        os.write(outcome, b"1")
        signal.pause()
    finally:
        os._exit(1)


def start(script, size):
    ranks = []
    for rank in range(size):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            run_rank(script, rank, size, writing)
        os.close(writing)
        ranks.append((pid, reading))
    return ranks


def has_ended(ranks):
    ended = all(os.read(reading, 1) for _, reading in ranks)
    for pid, reading in ranks:
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)
        os.close(reading)
    return ended


if __name__ == "__main__":
    jobs = [argument.split(":") for argument in sys.argv[1:]]
    ends = {}
    for first in range(0, len(jobs), AT_ONCE):
        started = {script: start(script, int(size)) for script, size in jobs[first:][:AT_ONCE]}
        ends |= {script: has_ended(ranks) for script, ranks in started.items()}
    print(json.dumps(ends))
