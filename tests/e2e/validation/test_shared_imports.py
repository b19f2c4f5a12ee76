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
    "process": ("os.getpid()", False, 3, "failed"),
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


def test_a_fork_may_run_the_first_op(tmp_path):
    source = """
        import multiprocessing, torch, torch.distributed as dist
        def count(number):
            return torch.ones(number).sum().item()
        with multiprocessing.Pool(1) as pool:
            assert pool.map(count, [3]) == [3]
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        model(torch.randn(2, 4)).square().mean().backward()
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    """
    write_files(tmp_path, {"train.py": source})
    (checked,) = validate_targets(
        tmp_path, {"train.py": {"timeout": 60}}, "--world-size=2"
    ).values()
    assert verdict_of(checked) == "passed", checked.target["validation"]
    assert "one rank with the whole batch" in str(checked.target["validation"])
