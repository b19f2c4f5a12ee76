"""Packages of GPU kernels that cannot run are replaced, and only those."""

from pathlib import Path

import pytest

from support.backend import validate_targets, verdict_of
from support.program import check_targets, write_files

SCRIPT = Path(__file__).with_name("scripts") / "gpu_packages.py"
QUICK = {"world-size": 2, "rules": {"graph-break": "off", "recompile": "off"}}
COMPUTES = "\nimport torch; torch.ones(1, requires_grad=True).sum().backward()"
IMPORTERS = {
    "third.py": "from flash_attn_interface import flash_attn_func",
    "insists.py": "try:\n import apex\nexcept ImportError:\n raise SystemExit('install apex')",
    "optional.py": "try:\n import apex\nexcept ImportError:\n apex = None\nassert apex is None",
    "asks.py": "import importlib.util; assert not importlib.util.find_spec('transformer_engine')",
    "own/real.py": "import flash_attn; assert flash_attn.own",
    "broken/real.py": "from flash_attn import flash_attn_func",
    "lacks.py": "import transformer_engine.pytorch as te; te.GroupedLinear",
    "other.py": "import library",
}


def notes_of(checked, rule="substituted-kernel"):
    return [found["message"] for found in checked.diagnostics if found["rule"] == rule]


def test_only_what_is_needed_and_cannot_run_is_replaced(tmp_path):
    packages = {
        "own/flash_attn.py": "own = True",
        "broken/flash_attn.py": "raise OSError('libcuda')",
    }
    packages["site-packages/library.py"] = "import mamba_ssm"
    write_files(tmp_path, packages | {name: text + COMPUTES for name, text in IMPORTERS.items()})
    target = QUICK | {"world-size": 1, "env": {"PYTHONPATH": "site-packages"}}
    found = check_targets(tmp_path, dict.fromkeys(IMPORTERS, target))
    assert not [checked.problems for checked in found.values() if checked.problems]
    replaced = {name for name, checked in found.items() if notes_of(checked)}
    assert replaced == {"third.py", "insists.py", "broken/real.py", "lacks.py"}
    assert {name for name in found if not found[name].complete} == {"lacks.py", "other.py"}


def test_attention_keeps_no_matrix_of_scores(tmp_path):
    target = QUICK | {"script": SCRIPT, "args": ["flash"], "env": {"TOKENS": "65536"}}
    (checked,) = check_targets(tmp_path, {"long": target}).values()
    assert checked.complete and not checked.problems
    assert len(notes_of(checked)) == 2
    assert checked.target["peak_memory"] < 2**30


@pytest.mark.parametrize("packages", ["flash", "engine"])
def test_a_step_with_substitutes_is_validated(tmp_path, packages):
    target = QUICK | {"script": SCRIPT, "args": [packages]}
    (checked,) = validate_targets(tmp_path, {packages: target}).values()
    assert verdict_of(checked) == "passed", checked.target["validation"]
    assert notes_of(checked) and not checked.problems
