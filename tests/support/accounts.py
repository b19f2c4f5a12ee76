"""What rank 0 of a script does, told alike for a simulated run and for real ranks."""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from support.program import WORKLOADS

CUDA_BEHAVIOURS = WORKLOADS / "cuda_behaviours.py"


class Job(NamedTuple):
    script: Path
    world_size: int
    args: tuple = ()


class Account(NamedTuple):
    events: list  # Each op on DTensors and each collective, with the types of its operands.
    error: str | None
    output: str

    @property
    def collectives(self):
        return [event for event in self.events if " among " in event]


def witness(folder, jobs, gpu=False):
    """Returns {job: Account} of real runs: on Gloo, or with `gpu` on CUDA tensors."""
    results = {job: folder / f"account{index}.json" for index, job in enumerate(jobs)}
    orders = [job._asdict() | {"result": result, "gpu": gpu} for job, result in results.items()]
    (folder / "jobs.json").write_text(json.dumps(orders, default=str))
    program = Path(__file__).with_name("witness.py")
    subprocess.run([sys.executable, "-P", program, folder / "jobs.json"], check=True)
    return {job: Account(**json.loads(result.read_text())) for job, result in results.items()}


def simulate(worker, folder, job):
    """Runs all of the script's steps, as real ranks do."""
    fields = {"world_size": job.world_size, "args": list(job.args), "steps": 1000}
    outcome = worker.run(folder, job.script.read_text(), **fields)
    assert outcome.ending in ("finished", "raised"), (outcome.facts("limit"), outcome.exit)
    errors = (f"{fact['type']}: {fact['message']}" for fact in outcome.facts("exception"))
    return Account(list(_events(outcome.records)), next(errors, None), outcome.output)


def _events(records):
    tables = defaultdict(list)

    def spell(value):
        kind, _, _, local, _ = tables["value"][value]
        (kind,) = tables["type"][kind]
        text = f"{kind['dtype']}{kind['shape']}"
        placements = [placement["text"] for placement in kind.get("placements", ())]
        return " ".join([text, *placements, f"local {spell(local)}"]) if placements else text

    for tag, *fields in records:
        tables[tag].append(fields)
        if tag in ("op", "enter"):
            (call,) = tables["call"][fields[0]]
            event = f"{call['name']}({', '.join(map(spell, fields[3]))})"
            if collective := call.get("collective"):
                yield f"{event} among {tables['group'][collective['group']][0]['ranks']}"
            elif tag == "enter" and call["kind"] != "boundary":
                yield event
