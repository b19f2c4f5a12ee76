"""The jobs that the worker runs, and a way to run one by hand.

    python -m shardlens.jobs SCRIPT --world-size N [--rank R] [--job JOB] [-- ARGUMENTS]

prints the trace, one record to a line. It runs the script with no guard on files or network.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import sys

from shardlens.request import Record, Request, Send

_JOBS = {
    "record": "shardlens.record.session",
    "dynamo": "shardlens.dynamo.job",
    "export": "shardlens.export.job",
    "validate": "shardlens.execute.job",
}


def prepare() -> None:
    """Does, once and before any fork, the work that every run would repeat."""
    from shardlens.warm.decisions import remember_decisions
    from shardlens.warm.fsdp_set_up import skip_other_ranks
    from shardlens.warm.holders import holders
    from shardlens.warm.imports import import_ahead

    import_ahead()
    for job in ("record", "dynamo"):
        importlib.import_module(_JOBS[job])
    remember_decisions()
    skip_other_ranks()
    holders.catch_up()


def run(request: Request, send: Send) -> None:
    """Runs a job in this process, which is of no further use afterwards."""
    importlib.import_module(_JOBS[request.job]).run(request, send)


def _main() -> None:
    parser = argparse.ArgumentParser(prog="python -m shardlens.jobs")
    parser.add_argument("script", type=os.path.abspath)
    parser.add_argument("args", nargs="*")
    parser.add_argument("--world-size", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--job", choices=_JOBS, default="record")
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
