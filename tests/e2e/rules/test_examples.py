"""The examples of docs/rules.md: the reported one gets its rule, and the mended one is clean."""

import re
import tomllib

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.backend import validate_targets
from support.program import REPOSITORY, check_targets

INTRODUCTION, *SECTIONS = (REPOSITORY / "docs/rules.md").read_text(encoding="utf-8").split("\n## ")


def block_after(title, text):
    match = re.search(rf"{title}\n\n```\w+\n(.*?)```", text, re.DOTALL)
    return match[1] if match else ""


MANUALS = {section.partition("\n")[0]: section for section in SECTIONS if "Reported:" in section}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("examples")
    static, numeric = {}, {}
    for rule, manual in MANUALS.items():
        keys = tomllib.loads(block_after("With this configuration:", manual))
        keys |= keys.pop("target", [{}])[0]
        keys |= {"world-size": 2, "rules": {} if rule in NO_DYNAMO else NO_DYNAMO}
        for kind, title in (("bad", "Reported:"), ("good", "Instead:")):
            text = block_after("after these lines:", INTRODUCTION) + block_after(title, manual)
            (folder / f"{rule}-{kind}.py").write_text(text, encoding="utf-8")
            (numeric if rule == "wrong-result" else static)[f"{rule}-{kind}.py"] = keys
    return check_targets(folder, static) | validate_targets(folder, numeric)


def test_only_rules_that_need_another_command_have_no_example():
    without = {section.partition("\n")[0] for section in SECTIONS} - set(MANUALS)
    assert without == {"export-failure", "communication-regression"}


@pytest.mark.parametrize("rule", MANUALS)
def test_the_reported_example_gets_its_rule(checked, rule):
    result = checked[f"{rule}-bad.py"]
    assert result.lines_of(rule), result.diagnostics
    assert [found for found in result.problems if found["rule"] != rule] == []


@pytest.mark.parametrize("rule", MANUALS)
def test_the_mended_example_is_clean(checked, rule):
    result = checked[f"{rule}-good.py"]
    assert result.complete
    assert (result.problems, result.lines_of(rule)) == ([], [])
