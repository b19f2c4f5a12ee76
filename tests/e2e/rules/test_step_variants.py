"""tests/cases/step_variants: the faults of a step in other shapes, each with a correct twin."""

import json
import shutil

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.backend import validate_targets, verdict_of
from support.program import CASES, check_targets

FOLDER = CASES / "step_variants"
EXPECTED = json.loads((FOLDER / "expected.json").read_text(encoding="utf-8"))
BY_CHECK = [name for name, case in EXPECTED.items() if case["rule"] != "wrong-result"]


def targets_in(folder, names):
    shutil.copytree(FOLDER, folder, dirs_exist_ok=True)
    return {
        f"{name}{twin}.py": {
            "world-size": EXPECTED[name]["world_size"],
            "steps": EXPECTED[name].get("steps", 1),
            "rules": NO_DYNAMO,
        }
        for name in names
        for twin in ("", "_fixed")
    }


def assert_told_apart(found, name):
    case = EXPECTED[name]
    lines = found[f"{name}.py"].lines_of(case["rule"])
    assert lines and set(lines) <= set(case["lines"]), found[f"{name}.py"].diagnostics
    twin = found[f"{name}_fixed.py"]
    assert twin.complete and not twin.problems and not twin.lines_of(case["rule"])


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    return check_targets(folder, targets_in(folder, BY_CHECK))


@pytest.mark.parametrize("name", BY_CHECK)
def test_check_tells_a_fault_from_its_twin(checked, name):
    assert_told_apart(checked, name)


@pytest.mark.slow
def test_so_does_validation(tmp_path):
    validated = validate_targets(tmp_path, targets_in(tmp_path, EXPECTED))
    for name, case in EXPECTED.items():
        assert_told_apart(validated, name)
        may_be_meant = case["rule"] == "dropped-gradient"
        verdict = "not_validated" if case["rule"] == "collective-mismatch" else "failed"
        assert may_be_meant or verdict_of(validated[f"{name}.py"]) == verdict, name
