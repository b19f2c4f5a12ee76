"""Training scripts against the same on one rank with the whole batch (programs/README.md)."""

import re
import shutil
from pathlib import Path

import pytest

from e2e.rules import marked_programs
from support.backend import validate_targets, verdict_of
from support.program import write_files

PROGRAMS = marked_programs.read_programs(Path(__file__).parent / "programs")
CHECKS_ITS_DEGREE = """
import sys
from header import *

degree = int(sys.argv[2])
assert world % degree == 0
up = torch.randn(16, 8).chunk(degree)[rank].clone().requires_grad_()
optimizer = torch.optim.SGD([up], lr=0.1)
hidden = torch.randn(4, 8) @ up.T
loss = (hidden.softmax(-1) if "--fault" in sys.argv else hidden.tanh()).square().sum()
dist.all_reduce(loss.data)
loss.backward()
optimizer.step()
"""


def has_fault(program):
    return len(re.findall(r"\bOK\b", program.text)) > 1


def complaints(program, found):
    correct, faulty = found[program.name], found.get(f"{program.name} faulty")
    details = "\n".join(correct.target["validation"]["details"])
    partial = re.search(r"# partial: (.*)", program.text)
    verdicts = ("partial", "not_validated") if partial else ("passed",)
    if correct.problems or verdict_of(correct) not in verdicts:
        yield f"{program.name} is {verdict_of(correct)}: {correct.problems} {details}"
    elif partial and partial[1] not in details:
        yield f"{program.name} has other reasons: {details}"
    lines = {n for n, line in enumerate(program.text.splitlines(), 1) if line.endswith("# here")}
    if faulty and (
        verdict_of(faulty) != "failed" or not any(p["line"] in lines for p in faulty.problems)
    ):
        yield f"{program.name} with its fault: {faulty.problems} {faulty.target['validation']}"


@pytest.mark.parametrize("slow", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_correct_step_passes_and_a_fault_is_found_at_its_line(slow, tmp_path):
    shutil.copy(marked_programs.FOLDER / "header.py", tmp_path)
    programs = [program for program in PROGRAMS if program.slow == slow]
    targets = {}
    for program in programs:
        (tmp_path / program.name).write_text(program.text, encoding="utf-8")
        keys = targets[program.name] = {"world-size": program.ranks, "steps": 2}
        if has_fault(program):
            targets[f"{program.name} faulty"] = keys | {"script": program.name, "args": ["--fault"]}
    found = validate_targets(tmp_path, targets)
    assert [text for program in programs for text in complaints(program, found)] == []


def test_a_script_that_checks_its_degree_gets_a_degree_of_one(tmp_path):
    shutil.copy(marked_programs.FOLDER / "header.py", tmp_path)
    (tmp_path / "a.py").write_text(CHECKS_ITS_DEGREE)
    args = {"right": ["--tp", "2"], "wrong": ["--tp", "2", "--fault"], "unknown": ["--ways", "2"]}
    targets = {name: {"script": "a.py", "world-size": 2, "args": a} for name, a in args.items()}
    (tmp_path / "mesh.json").write_text('{"mesh": {"tp_size": 2}}')
    others = {
        "keyword.py": 'dict(tensor_parallel_degree=2)["tensor_parallel_degree"]',
        "file.py": '__import__("json").load(open("mesh.json"))["mesh"]["tp_size"]',
    }
    for name, degree in others.items():
        (tmp_path / f"by_{name}").write_text(CHECKS_ITS_DEGREE.replace("int(sys.argv[2])", degree))
        targets[f"by_{name}"] = {"world-size": 2}
    verdicts = {name: verdict_of(v) for name, v in validate_targets(tmp_path, targets).items()}
    assert (verdicts["right"], verdicts["wrong"]) == ("passed", "failed")
    assert verdicts["by_keyword.py"] == verdicts["by_file.py"] == "passed"
    assert verdicts["unknown"] != "passed"


def test_code_of_later_steps_is_named(tmp_path):
    shutil.copy(marked_programs.FOLDER / "header.py", tmp_path)
    source = """
        from header import *
        model = DistributedDataParallel(mlp())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for step, x in enumerate(torch.randn(9, world, 4, 8)):
            model(x[rank]).mean().backward()
            optimizer.step()
            if step == 8:
                dist.barrier()
    """
    write_files(tmp_path, {"a.py": source})
    found = validate_targets(tmp_path, {"a.py": {"world-size": 2}})["a.py"]
    assert verdict_of(found) == "passed"
    assert "not validated: the branch at a.py:" in "".join(found.target["validation"]["details"])
