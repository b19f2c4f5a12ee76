"""Imported by a script under validation, it breaks one collective of each rank's program.

The script's arguments are a mutation, a kind of collective, and which one of that kind.
"""

import sys

from shardlens.jobs.validate.backend.program import InstructionKind
from shardlens.jobs.validate.errors import Limit
from shardlens.jobs.validate.ranks import rank as rank_module
from shardlens.jobs.validate.recording.observer import Observer

lower = rank_module.lower


def nothing(instruction, collective, rank):
    return instruction, collective


def drop(instruction, collective, rank):
    return None, collective


def sum_for_average(instruction, collective, rank):
    return instruction, collective._replace(reduce={"sum": "avg", "avg": "sum"}[collective.reduce])


def swap_shards(instruction, collective, rank):
    inputs, outputs = instruction.inputs[::-1], instruction.outputs[::-1]
    return instruction._replace(inputs=inputs, outputs=outputs), collective


def wrong_group(instruction, collective, rank):
    """The other axis of a mesh of two by two."""
    partner = rank ^ 3 ^ collective.ranks[0] ^ collective.ranks[1]
    return instruction, collective._replace(ranks=tuple(sorted((rank, partner))))


def lower_wrongly(*arguments):
    program = lower(*arguments)
    mutation, kind, index = sys.argv[1:]
    instructions, collectives = program.instructions, program.collectives
    if not any(len(collective.ranks) > 1 for collective in collectives):
        return program  # A reference.
    positions = [
        position
        for position, instruction in enumerate(instructions)
        if instruction.kind == InstructionKind.COLLECTIVE
        and collectives[instruction.number].kind == kind
    ]
    if int(index) >= len(positions):
        raise Limit(f"the program has {len(positions)} of them")
    position = positions[int(index)]
    old = instructions[position]
    new, collective = globals()[mutation](old, collectives[old.number], program.rank)
    instructions[position : position + 1] = [new._replace(number=len(collectives))] if new else []
    collectives.append(collective)
    return program


rank_module.lower = lower_wrongly
# The comparison with the script's own run would object before any other could.
Observer.witness = lambda observer, tensor, context: observer.moment(tensor)
