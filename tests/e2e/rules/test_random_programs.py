"""`check` and `validate` on random programs. With `-s`, the rates are printed."""

from collections import Counter

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from e2e.rules.random_programs import make_program
from e2e.rules.random_steps import make_step
from support.backend import validate_targets, verdict_of
from support.program import check_targets


@pytest.mark.parametrize(
    ("make", "seeds", "by_check"),
    [
        (make_program, range(4), 0.5),
        (make_step, range(10), 0.4),
        pytest.param(make_program, range(60), 0.9, marks=pytest.mark.slow),
        pytest.param(make_step, range(200), 0.5, marks=pytest.mark.slow),
    ],
)
def test_no_false_alarm_and_no_fault_missed(tmp_path, make, seeds, by_check):
    programs = {f"seed_{seed}.py": make(seed) for seed in seeds}
    for name, program in programs.items():
        (tmp_path / name).write_text(program.text, encoding="utf-8")
    targets = {name: {"world-size": 2, "rules": NO_DYNAMO} for name in programs}
    checked = check_targets(tmp_path, targets, timeout=1800)
    validated = validate_targets(tmp_path, targets, timeout=1800)

    planted = {name for name, program in programs.items() if program.fault}
    failed = {name for name in programs if verdict_of(validated[name]) == "failed"}
    warned = {name for name in programs if checked[name].problems}
    counts = [Counter(programs[n].fault for n in planted & s) for s in (planted, warned, failed)]
    for fault in sorted(counts[0]):
        print(
            "{}: {} planted, {} by check, {} by validate".format(fault, *(c[fault] for c in counts))
        )
    print(f"{len(planted)} planted, {len(warned)} get a warning, {len(failed)} fail validation")

    assert all(result.complete for result in checked.values())
    correct = {name: validated[name].target["validation"] for name in programs.keys() - planted}
    assert {name: found for name, found in correct.items() if found["verdict"] != "passed"} == {}
    assert {name: checked[name].problems for name in warned - planted} == {}
    assert {name: programs[name].fault for name in planted - failed} == {}
    assert len(warned) >= by_check * len(planted)
