"""Runs a job by hand, with no guard on files or network, and prints its trace.

python -m shardlens.jobs SCRIPT --world-size N [--rank R] [--job JOB] [-- ARGUMENTS]
"""

from __future__ import annotations

import argparse
import json
import os
import sys

from shardlens.jobs import prepare, run
from shardlens.request import Record, Request


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shardlens.jobs")
    parser.add_argument("script", type=os.path.abspath)
    parser.add_argument("args", nargs="*")
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--job", choices=("record", "dynamo", "export"), default="record")
    parser.add_argument("--options", type=json.loads, default={})
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    arguments = vars(parser.parse_args(sys.argv[1:split]))
    arguments["args"] += sys.argv[split + 1 :]
    trace = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def send(records: list[Record]) -> None:
        trace.writelines(json.dumps(record) + "\n" for record in records)
        trace.flush()

    prepare()
    run(Request(**arguments), send)
    os._exit(0)


if __name__ == "__main__":
    _main()
