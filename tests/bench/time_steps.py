"""Runs a training script on this machine's GPU, and prints its step time and memory as JSON.

python time_steps.py SCRIPT [ARGUMENT ...]
"""

import itertools
import json
import runpy
import statistics
import sys
import time

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def main() -> None:
    ends = []

    def note_end(*_: object) -> None:
        torch.cuda.synchronize()
        ends.append(time.perf_counter())

    register_optimizer_step_post_hook(note_end)
    sys.argv.pop(0)
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except torch.OutOfMemoryError:
        print(json.dumps({"seconds": None, "reserved": None}))
        return
    # The first step, which creates the optimizer's state, has no start here.
    seconds = statistics.median(end - start for start, end in itertools.pairwise(ends))
    print(json.dumps({"seconds": seconds, "reserved": torch.cuda.max_memory_reserved()}))


if __name__ == "__main__":
    main()
