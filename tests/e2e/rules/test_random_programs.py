"""The static verdict on random programs, against validation with real numbers."""

from collections import Counter

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from e2e.rules.random_programs import make_program
from support.backend import validate_targets, verdict_of
from support.program import check_targets


@pytest.mark.parametrize(
    ("seeds", "least_share"),
    [(range(4), 0.5), pytest.param(range(60), 0.7, marks=pytest.mark.slow)],
)
def test_no_false_alarm_and_most_faults_found(tmp_path, seeds, least_share):
    programs = {f"seed_{seed}.py": make_program(seed) for seed in seeds}
    for name, program in programs.items():
        (tmp_path / name).write_text(program.text, encoding="utf-8")
    targets = {name: {"world-size": 2, "rules": NO_DYNAMO} for name in programs}
    checked, validated = check_targets(tmp_path, targets), validate_targets(tmp_path, targets)

    planted = {name for name, program in programs.items() if program.fault}
    wrong = {name for name in programs if verdict_of(validated[name]) == "failed"}
    warned = {name for name in programs if checked[name].problems}
    found = Counter(programs[name].fault for name in planted & warned)
    for fault, count in Counter(programs[name].fault for name in planted).most_common():
        print(f"{fault}: {found[fault]} of {count}")
    print(f"{len(planted)} planted, {len(wrong)} fail validation, {len(warned)} get a warning")
    print("planted, but not found by validation:", sorted(planted - wrong))

    assert all(result.complete for result in checked.values())
    assert {verdict_of(validated[name]) for name in programs.keys() - planted} == {"passed"}
    assert {name: checked[name].problems for name in warned - planted} == {}
    assert len(wrong & warned) >= least_share * len(wrong) > 0
