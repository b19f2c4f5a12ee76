"""Works on captured programs, which needs a process that may fork. Prints its results as JSON.

experiments.py LIBRARIES mutations | agreement FOLDER
"""

import json
import os
import sys
from pathlib import Path

import torch

from shardlens import jobs
from shardlens.jobs.validate import build, native
from shardlens.jobs.validate.execution import Execution
from shardlens.jobs.validate.launcher import Launcher
from shardlens.jobs.validate.processes import Processes
from shardlens.jobs.validate.program import InstructionKind, Probe
from shardlens.jobs.validate.report import Report
from shardlens.jobs.validate.validation import Validation
from shardlens.request import Request

HERE = Path(__file__).parent
STEP_COLLECTIVES = ("all_gather", "all_reduce", "reduce_scatter")


def drop(instruction, collective, rank):
    return None, collective


def sum_for_average(instruction, collective, rank):
    other = {"sum": "avg", "avg": "sum"}.get(collective.reduce, collective.reduce)
    return instruction, collective._replace(reduce=other)


def swap_shards(instruction, collective, rank):
    inputs, outputs = instruction.inputs[::-1], instruction.outputs[::-1]
    return instruction._replace(inputs=inputs, outputs=outputs), collective


def wrong_group(instruction, collective, rank):
    """The other axis of a mesh of two by two."""
    partner = rank ^ 3 ^ collective.ranks[0] ^ collective.ranks[1]
    return instruction, collective._replace(ranks=tuple(sorted((rank, partner))))


def positions_of_collectives(program):
    return [
        position
        for position, instruction in enumerate(program.instructions)
        if instruction.kind == InstructionKind.COLLECTIVE
        and program.collectives[instruction.number].kind in STEP_COLLECTIVES
    ]


def mutated(program, index, mutation):
    """None if the mutation changes nothing of the `index`th collective."""
    position = positions_of_collectives(program)[index]
    old = program.instructions[position]
    new, collective = mutation(old, program.collectives[old.number], program.rank)
    if (new, collective) == (old, program.collectives[old.number]):
        return None
    instructions = list(program.instructions)
    instructions[position : position + 1] = (
        [new._replace(number=len(program.collectives))] if new else []
    )
    collectives = [*program.collectives, collective]
    return program._replace(instructions=instructions, collectives=collectives)


def mutations(processes):
    """For each mutation and each collective that it fits, the oracle that objects."""
    request = Request(script=str(HERE.parents[1] / "cases" / "clean_fsdp2_tp.py"), world_size=4)
    launcher = Launcher(request, processes)
    ranks = launcher.capture(lambda _: None)
    for rank in ranks:
        # The comparison with the script's own run would object before any oracle could.
        rank.outline.norms.clear()

    def objection(programs):
        records = []
        report = Report(request, records.extend)
        changed = [rank._replace(program=p) for rank, p in zip(ranks, programs, strict=True)]
        Validation(changed, launcher, report).judge()
        report.end("finished")
        facts = [record[1] for record in records if record[0] == "fact"]
        return next((fact["oracle"] for fact in facts if fact["kind"] == "divergence"), None)

    found = {"nothing": [objection([rank.program for rank in ranks])]}
    for mutation in (drop, sum_for_average, swap_shards, wrong_group):
        indices = range(len(positions_of_collectives(ranks[0].program)))
        variants = [[mutated(rank.program, index, mutation) for rank in ranks] for index in indices]
        found[mutation.__name__] = [objection(programs) for programs in variants if all(programs)]
    return found


def agreement(processes, folder):
    """For each graph, the errors of its results against those that `joint_mlp.py` saved."""
    launcher = Launcher(Request(script=str(HERE / "joint_mlp.py"), world_size=2), processes)
    saved = [torch.load(f"{folder}/{rank}.pt") for rank in range(2)]

    def errors(ranks, programs, probes, kind):
        kept = [Probe(rank, probe) for rank in range(2) for probe in probes[rank]]
        execution = Execution([r.process for r in ranks], programs, "lockstep", launcher.store())
        values = execution.run([], kept).values
        expected = [tensor for results in saved for tensor in results[kind]]
        pairs = zip(kept, expected, strict=True)
        return [float((values[probe] - value).norm() / value.norm()) for probe, value in pairs]

    ranks = launcher.capture(lambda _: None)
    roots = [rank.outline.roots[0] for rank in ranks]
    probes = [[h.probe for h in (*r.calls[0].outputs, *r.gradients.values())] for r in roots]
    found = {"the recorded graph": errors(ranks, [r.program for r in ranks], probes, "recorded")}
    ranks = launcher.capture(lambda _: None, exported=True)
    for graphs in zip(*(rank.process.call("exported").graphs for rank in ranks), strict=True):
        programs, probes = [g.program for g in graphs], [g.probes for g in graphs]
        found[graphs[0].name] = errors(ranks, programs, probes, "exported")
    return found


if __name__ == "__main__":
    libraries, name, *arguments = sys.argv[1:]
    jobs.prepare()
    native.load(build.library(Path(libraries), lambda: None))
    with Processes() as all_processes:
        print(json.dumps(globals()[name](all_processes, *arguments)), flush=True)
    os._exit(0)
