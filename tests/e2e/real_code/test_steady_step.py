"""The figures are those of one step in the middle of training, and are said briefly."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest

from support.program import CASES, REPOSITORY, check_targets, shardlens, write_files
from support.traffic import calls_in_step

HABITS = Path(__file__).with_name("scripts") / "habits.py"
TRAINERS = CASES / "trainers"
QUICK = {"world-size": 2, "rules": {"graph-break": "off", "recompile": "off"}}
ENGINE = """
    def fit(step):
        for epoch in range(10):
            batches = 0
            while batches < 1000:
                step()
                batches += 1
        return "done"
"""
GROUPS = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    alone = [dist.new_group([each]) for each in range(4)][rank]
    rows = [dist.new_group([a, a + 1], group_desc="experts") for a in (0, 2)]
    ring_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    others = [dist.new_group(ranks) for ranks in ([0, 3], [1, 2])]
    weight = torch.ones(2, requires_grad=True)
    weight.sum().backward()
    for group in (alone, rows[rank // 2], ring_group, others[rank in (1, 2)]):
        dist.all_reduce(torch.ones(2), group=group)
"""
SETS_GRADIENTS = """
    import torch
    weight = torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.1)
    weight.grad = weight.detach() * 2
    optimizer.step()
"""


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("steady")
    scripts = {"groups.py": GROUPS, "no_backward.py": SETS_GRADIENTS}
    scripts["raises.py"] = "import engine; engine.fit(None)"
    write_files(folder, scripts | {"site-packages/engine.py": ENGINE})
    base = QUICK | {"env": {"PYTHONPATH": "site-packages"}}
    habits = ("none", "count", "sanity", "probe", "first", "each", "log", "library", "tokens")
    targets = {habit: base | {"script": HABITS, "args": [habit]} for habit in habits}
    targets |= {name: base | {"script": TRAINERS / f"{name}.py"} for name in TRAINER_CASES}
    targets |= dict.fromkeys(scripts, base)
    targets["groups.py"] = base | {"world-size": 4, "groups": {"diagonal": [0, 3]}}
    return check_targets(folder, targets)


TRAINER_CASES = ("ddp_buckets", "pipeline_phases", "exit_mid_step")


@pytest.mark.parametrize("habit", ["count", "sanity", "probe", "first", "each", "log", "library"])
def test_a_habit_adds_nothing_to_the_step(found, habit):
    step = {"forward all_gather": 2, "backward all_gather": 2}
    assert calls_in_step(found["none"]) == step | {"backward reduce_scatter": 2}
    # After an evaluation, FSDP2 really does prefetch one layer too many.
    prefetch = Counter({"backward all_gather": habit == "each"})
    assert calls_in_step(found[habit]) == calls_in_step(found["none"]) + prefetch
    assert found[habit].complete and not found[habit].problems
    assert found[habit].target["steps"] == 1
    assert found[habit].collectives[-1]["kind"] == "barrier"


def test_a_count_before_the_model_belongs_to_the_forward_pass(found):
    assert calls_in_step(found["tokens"]) - calls_in_step(found["none"]) == {
        "forward all_reduce": 1
    }


def test_ddp_has_its_later_buckets(found):
    assert calls_in_step(found["ddp_buckets"]) == {"backward all_reduce": 9}


def test_a_message_has_the_phase_of_its_data(found):
    assert calls_in_step(found["pipeline_phases"]) == {
        "forward send": 2,
        "backward recv": 2,
    }


@pytest.mark.parametrize("name", ["exit_mid_step", "no_backward.py"])
def test_a_run_without_a_whole_step_is_not_complete(found, name):
    assert not found[name].complete and found[name].target["estimate"] is None
    assert [each["rule"] for each in found[name].diagnostics] == ["simulation-limit"]


def test_groups_have_names_and_those_of_one_rank_are_not_listed(found):
    assert [row["axis"] for row in found["groups.py"].collectives] == [
        "experts",
        "ring",
        "diagonal",
    ]


def test_an_error_names_the_librarys_line(found):
    assert "raised in `fit`, at engine.py:5" in found["raises.py"].problems[0]["notes"]


def test_the_summary_has_each_stage_and_the_worst_in_its_headline():
    output = shardlens("check", "pipeline_phases.py", "--world-size=2", cwd=TRAINERS).stdout
    assert "in 1 step, peak memory 880.8 MiB on rank 1" in output
    assert "stage 0 (rank 0): 4 collectives" in output and "stage 1 (rank 1): 4" in output


def test_no_note_speaks_of_fsdp_under_ddp():
    output = shardlens("check", "compiled_ddp.py", "--world-size=2", "--all-notes", cwd=TRAINERS)
    assert "DDP's hooks" in output.stdout and "FSDP" not in output.stdout


def test_notes_of_one_kind_fold_into_a_line(tmp_path):
    branches = "".join(f"    if step == {n}:\n        print({n})\n" for n in range(5, 9))
    loop = (
        "import torch\nfor step in range(9):\n    torch.ones(1).requires_grad_().exp().backward()\n"
    )
    write_files(tmp_path, {"a.py": loop + branches})
    folded, whole = (
        shardlens("check", "a.py", "--world-size=1", *f, cwd=tmp_path).stdout
        for f in ([], ["--all-notes"])
    )
    assert (folded.count("note[not-reached]"), whole.count("note[not-reached]")) == (1, 4)
    assert "(and 3 more)" in folded


def test_a_baseline_of_the_first_iteration_still_passes_and_still_guards(tmp_path):
    shutil.copy(TRAINERS / "ddp_buckets.py", tmp_path)
    shutil.copy(REPOSITORY / "tests/released/b1aa5d5/ddp-baseline.json", tmp_path / "old.json")

    def check(*options):
        quick = (
            "--world-size=2",
            "--ignore=graph-break",
            "--ignore=recompile",
            "--baseline=old.json",
        )
        return shardlens("check", *options, *quick, cwd=tmp_path).returncode

    assert check("ddp_buckets.py") == 0
    source = (tmp_path / "ddp_buckets.py").read_text()
    write_files(
        tmp_path, {"other.py": source, "ddp_buckets.py": source.replace("range(16)", "range(17)")}
    )
    assert check("other.py", "--update-baseline") == 0
    entries = json.loads((tmp_path / "old.json").read_text())["targets"]
    assert [entry.get("first_iteration") for entry in entries] == [True, None]
    assert check("ddp_buckets.py") == 1
