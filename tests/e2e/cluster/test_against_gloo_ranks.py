"""Random programs give the values that real Gloo ranks give, and hang where those do."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from e2e.cluster.random_collectives import write_program
from e2e.rules.marked_programs import NO_DYNAMO
from support.program import check_targets


@pytest.mark.parametrize("seeds", [range(8), pytest.param(range(8, 208), marks=pytest.mark.slow)])
def test_values_and_hangs_are_those_of_gloo(tmp_path, seeds):
    programs = {f"seed{seed}.py": write_program(seed) for seed in seeds}
    for name, program in programs.items():
        (tmp_path / name).write_text(program.source())
    jobs = [f"{name}:{program.world_size}" for name, program in programs.items()]
    command = [sys.executable, Path(__file__).with_name("gloo_ranks.py"), *jobs]
    ends = json.loads(subprocess.check_output(command, cwd=tmp_path))
    sound = {name for name in programs if ends[name] and not programs[name].calls_disagree()}
    assert sound >= {name for name, program in programs.items() if not program.fault}
    assert not all(ends.values())
    for name in programs.keys() - sound:
        for values in tmp_path.glob(name.replace(".py", ".*.json")):
            values.unlink()

    # A sound program asserts that it sees what its real ranks saw.
    targets = {n: {"world-size": p.world_size, "rules": NO_DYNAMO} for n, p in programs.items()}
    wrong = {}
    for name, checked in check_targets(tmp_path, targets, timeout=3000).items():
        rules = {found["rule"] for found in checked.problems}
        if rules != (set() if name in sound else {"collective-mismatch"}) or (
            name in sound and not checked.complete
        ):
            wrong[name] = (ends[name], [found["message"] for found in checked.diagnostics])
    print(f"{len(sound)} sound, {list(ends.values()).count(False)} that hang or crash on Gloo")
    assert wrong == {}
