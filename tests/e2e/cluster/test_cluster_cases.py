"""Every script of tests/cases/cluster gives its expected result under `check`."""

import json
import shutil

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.program import CASES, check_targets

EXPECTED = json.loads((CASES / "cluster" / "expected.json").read_text(encoding="utf-8"))

pytestmark = pytest.mark.compat


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    shutil.copytree(CASES / "cluster", folder, dirs_exist_ok=True)
    targets = {
        name: {"world-size": case["world_size"], "rules": NO_DYNAMO, **case.get("target", {})}
        for name, case in EXPECTED.items()
    }
    return check_targets(folder, targets)


@pytest.mark.parametrize("name", [name for name, case in EXPECTED.items() if not case["faulty"]])
def test_a_correct_script_is_clean(checked, name):
    assert checked[name].problems == []
    assert checked[name].complete


@pytest.mark.parametrize("name", [name for name, case in EXPECTED.items() if case["faulty"]])
def test_a_fault_is_found_at_its_line(checked, name):
    case, problems = EXPECTED[name], checked[name].problems
    assert problems, checked[name].diagnostics
    for found in problems:
        assert found["rule"] == case.get("rule", found["rule"])
        assert found["line"] in case["lines"]
