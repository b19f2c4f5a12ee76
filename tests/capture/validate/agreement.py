"""Prints, for each graph, the errors of its results against those that `joint_mlp.py` saved.

agreement.py LIBRARIES FOLDER

It takes the place of the job `validate`, and asks what the server would.
"""

import json
import os
import selectors
import sys
import tempfile
from pathlib import Path

import torch

from shardlens.jobs.validate import job
from shardlens.jobs.validate.backend import build, native
from shardlens.jobs.validate.ranks.launcher import Launcher
from shardlens.request import Request
from shardlens.worker import processes
from shardlens.worker.run import Run

SCRIPT = Path(__file__).with_name("joint_mlp.py")
GRAPHS = {"joint": "the joint graph", "partitioned": "the partitioned graph"}


def agreement(answers, folder):
    saved = [torch.load(f"{folder}/{rank}.pt") for rank in range(2)]

    def errors(programs, moments, kind):
        probes = [
            [program, before, value, -1]
            for program, own in zip(programs, moments, strict=True)
            for value, before in own
        ]
        plan = {"mode": "plain", "probes": probes, "kept": len(probes), "axes": [], "checks": []}
        batch = answers.execute(programs, **plan)["batch"]
        found = [answers.batches.compute({"batch": batch, "index": i}) for i in range(len(probes))]
        expected = [tensor for results in saved for tensor in results[kind]]
        pairs = zip(found, expected, strict=True)
        return [float((one - other).norm() / other.norm()) for one, other in pairs]

    ranks = answers.record("plain", 2, [], [])
    programs = [rank["program"] for rank in ranks]
    found = {"the recorded graph": errors(programs, list(map(results_of, ranks)), "recorded")}
    exported = [answers.exported(rank["program"]) for rank in answers.record("exported", 2, [], [])]
    for graphs in zip(*(rank["graphs"] for rank in exported), strict=True):
        programs, moments = ([graph[key] for graph in graphs] for key in ("program", "results"))
        found[GRAPHS[graphs[0]["kind"]]] = errors(programs, moments, "exported")
    return found


def results_of(recording):
    """The model's output and gradients, as plain values."""
    values = [record for record in json.loads(recording["records"]) if record[0] == "value"]
    (module,) = recording["modules"]
    moments = [*module["calls"][0]["outputs"], *(moment for _, moment in module["gradients"])]
    return [(value if values[value][4] < 0 else values[value][4], at) for value, at in moments]


def serve(request, *_):
    library = build.library(Path(sys.argv[1]), lambda: None)
    native.load(library)
    print(json.dumps(agreement(job.Answers(Launcher(request, library), list), sys.argv[2])))


if __name__ == "__main__":
    job.serve = serve
    processes.adopt_orphans()  # As the supervisor does: rank 0 forks rank 1.
    selector = selectors.PollSelector()
    request = Request(job="validate", script=str(SCRIPT), world_size=2)
    with tempfile.TemporaryDirectory() as folder:
        run = Run(request, f"{folder}/run", os.open(os.devnull, os.O_WRONLY), selector)
        while not run.watch():
            for key, _ in selector.select(0.1):
                if key.data.read(key.fd) == b"":
                    selector.unregister(key.fd)
        run.cancel()
        run.close()
        print(run.ranks[0]._output.text().strip())
