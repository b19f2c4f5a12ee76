"""The ranks of a validation import once, and get the verdict of ranks that start apart."""

import pytest

from support.backend import validate_targets, verdict_of
from support.program import write_files
from support.variants import PRELUDE

STEP = """
importers = [None] * size
dist.all_gather_object(importers, library.IMPORTER)
assert len(set(importers)) == min(size, int(sys.argv[1])), importers
x = DTensor.from_local(torch.full((4,), float(library.NUMBER)), mesh, [Replicate()])
(x.requires_grad_() * 2).sum().backward()
"""
# By name: what a module takes at import, whether it is installed, its importers, and the verdict.
IMPORTS = {
    "constant": ("torch.arange(3).sum()", True, 1, "passed"),
    "rank": ("os.environ['RANK']", True, 3, "failed"),
    "random": ("torch.rand(())", True, 3, "failed"),
    "process": ("getattr(os, 'get' + 'pid')()", False, 3, "failed"),
    "missing": ("__import__('nothing_of_this_name')", True, 1, "not_validated"),
    "crash": ("os.abort()", True, 1, "not_validated"),
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder, targets = tmp_path_factory.mktemp("shared_imports"), {}
    write_files(folder, {"train.py": f"import library\n{PRELUDE}{STEP}"})
    for name, (expression, is_installed, importers, _) in IMPORTS.items():
        place = folder / name / ("site-packages" if is_installed else "own")
        text = f"import os, torch\nNUMBER = {expression}\nIMPORTER = getattr(os, 'get' + 'pid')()"
        write_files(place, {"library.py": text})
        targets[name] = {"script": "train.py", "args": [str(importers)], "timeout": 120}
        targets[name]["env"] = {"PYTHONPATH": str(place)}
    return validate_targets(folder, targets, "--world-size=3")


@pytest.mark.parametrize("name", IMPORTS)
def test_what_an_import_takes_decides_the_verdict(name, found):
    validation = found[name].target["validation"]
    assert verdict_of(found[name]) == IMPORTS[name][-1], (validation, found[name].diagnostics)
    assert "did not end" not in validation["summary"]
