"""Has programs executed, in lockstep or by a process each."""

from __future__ import annotations

from typing import Any, NamedTuple

from shardlens.jobs.validate.backend.lowering import Probe
from shardlens.jobs.validate.backend.native import Executed
from shardlens.jobs.validate.backend.process_groups import Store
from shardlens.jobs.validate.backend.program import (
    Call,
    Check,
    InstructionKind,
    Operand,
    Program,
    read_axes,
)
from shardlens.jobs.validate.ranks.processes import Process, call_all


class Member(NamedTuple):
    """A program, which stays in the process that recorded it."""

    process: Process
    own_number: int
    number: int
    """As the server knows it."""
    is_alone: bool
    """It is a reference's."""


def execute(
    members: list[Member],
    backend: str,
    store: Store,
    *,
    mode: str,
    probes: list[list[int]],
    kept: int,
    axes: list[Any],
    checks: list[Any],
) -> tuple[Executed, int]:
    """Takes an `Execution`, whose first `kept` probes are kept. Also counts the ops that ran.

    The first member's process runs all ranks in lockstep, and measures the checks on any backend.
    """
    shares: dict[int, list[Probe]] = {member.number: [] for member in members}
    for number, (program, *moment) in enumerate(probes):
        shares[program].append(Probe(number, *moment))
    lowered = call_all(
        [
            (member.process, "lower", (member.own_number, rank, shares[member.number]))
            for rank, member in enumerate(members)
        ]
    )
    programs: list[Program] = [program for program, _ in lowered]
    calls = {number: own for number, (_, own) in zip(shares, lowered, strict=True)}
    planned = _read_checks(checks, axes, calls)
    instructions = (each for program in programs for each in program.instructions)
    operations = sum(each.kind != InstructionKind.PROBE for each in instructions)

    first = members[0]
    in_lockstep = backend == "lockstep" or mode == "disturbed" or first.is_alone
    if in_lockstep and mode != "cuda_graph":
        arguments = (programs, planned, list(range(kept)), mode, first.is_alone)
        return first.process.call("execute", *arguments), operations

    if in_lockstep:
        parts = [(first.process, programs, list(range(len(probes))))]
    else:
        collectives = [each for program in programs for each in program.collectives]
        call_all([(each.process, "connect", (backend, store, collectives)) for each in members])
        parts = [
            (member.process, [program], [probe.number for probe in shares[member.number]])
            for member, program in zip(members, programs, strict=True)
        ]
    results: list[Executed] = call_all(
        [
            (process, "execute", (own, [], shown, mode, False, not in_lockstep))
            for process, own, shown in parts
        ]
    )
    numbers = (number for *_, shown in parts for number in shown)
    values = dict(zip(numbers, (value for part in results for value in part.values), strict=True))
    measured = {number: values[number] for number in range(kept, len(probes))}
    executed = Executed(
        [values[number] for number in range(kept)],
        first.process.call("measure", planned, measured) if planned else [],
        [peak for part in results for peak in part.peak_bytes],
    )
    return executed, operations


def _read_checks(
    checks: list[Any], axes: list[Any], calls: dict[int, dict[int, Call]]
) -> list[Check]:
    shardings = list(map(read_axes, axes))

    def read_operands(operands: list[Any]) -> list[Operand]:
        return [Operand(shardings[sharding], *rest) for sharding, *rest in operands]

    return [
        Check(
            (calls[program][call],) if call >= 0 else (),
            read_operands(inputs),
            read_operands(outputs),
            float(epsilon),
        )
        for program, call, inputs, outputs, epsilon in checks
    ]
