"""The scripts of tests/cases/step: what `check` finds in the faulty ones, and nothing in a twin."""

import json
import shutil

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.backend import validate_targets, verdict_of
from support.program import CASES, check_targets, write_files

EXPECTED = json.loads((CASES / "step" / "expected.json").read_text(encoding="utf-8"))
RULES = {
    "contrastive_pairs.py": "dropped-gradient",
    "expert_checkpoint.py": "checkpoint-collision",
    "flat_average.py": "missing-wait",
    "frequency_buffer.py": "uninitialized-tensor",
    "long_accumulation.py": "wrong-gradient",
    "norm_clipping.py": "replica-divergence",
    "optimizer_order.py": "untrained-parameter",
    "padded_tokens.py": "unequal-token-counts",
    "pipeline_accumulation.py": "rescaled-gradient",
    "pipeline_tied.py": "broken-tie",
    "recomputed_block.py": "recompute-mismatch",
    "shard_clipping.py": "local-clipping",
    "shuffled_loader.py": "same-samples",
    "skipped_batch.py": "collective-mismatch",
    "softmax_across_shards.py": "shard-as-whole",
    "tied_head_meta.py": "broken-tie",
}
TWINS = [name for name, case in EXPECTED.items() if not case["faulty"]]


def targets_in(folder, names):
    shutil.copytree(CASES / "step", folder, dirs_exist_ok=True)
    return {
        name: {"world-size": 2, "rules": NO_DYNAMO, **EXPECTED[name].get("target", {})}
        for name in names
    }


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("step")
    return check_targets(folder, targets_in(folder, RULES))


@pytest.mark.parametrize("name", RULES)
def test_a_fault_gets_its_rule_at_its_line(faulty, name):
    lines = faulty[name].lines_of(RULES[name])
    assert lines and set(lines) <= set(EXPECTED[name]["lines"]), faulty[name].diagnostics
    assert {found["rule"] for found in faulty[name].problems} <= {RULES[name]}


def test_a_validation_whose_numbers_agree_fails_on_a_silent_fault(tmp_path):
    targets = targets_in(tmp_path, ["optimizer_order.py", "expert_checkpoint.py"])
    for name, rule in RULES.items():
        if name in targets:
            keys = {"script": name, "args": ["again"], "rules": {rule: "off"}}
            targets[f"{name} off"] = targets[name] | keys
    found = validate_targets(tmp_path, targets)
    assert verdict_of(found["optimizer_order.py"]) == "failed"
    assert found["optimizer_order.py"].lines_of("untrained-parameter") == [13]
    assert found["expert_checkpoint.py"].lines_of("checkpoint-collision") == [26]
    assert verdict_of(found["expert_checkpoint.py off"]) == "passed"
    assert verdict_of(found["optimizer_order.py off"]) == "partial"


@pytest.mark.slow
def test_no_twin_gets_an_alarm(tmp_path):
    checked = check_targets(tmp_path, targets_in(tmp_path, TWINS))
    assert {name: found.problems for name, found in checked.items() if found.problems} == {}
    assert all(found.complete for found in checked.values())


@pytest.mark.slow
def test_validation_fails_each_fault_at_its_line_and_passes_the_twins(tmp_path):
    validated = validate_targets(tmp_path, targets_in(tmp_path, EXPECTED))
    for name, case in EXPECTED.items():
        lines = {found["line"] for found in validated[name].problems}
        if case["faulty"] and not case.get("may_be_intended"):
            assert lines and lines <= set(case["lines"]), (name, validated[name].problems)
            assert verdict_of(validated[name]) not in ("passed", "partial"), name
        else:
            assert not lines, (name, validated[name].problems)
    # On one rank, the whole batch gives it no reason to skip a step.
    assert [n for n in TWINS if verdict_of(validated[n]) != "passed"] == ["skipped_batch_fixed.py"]


def test_a_detached_gather_is_noted_unless_the_own_part_is_put_back(tmp_path):
    script = """
        import sys, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        features = torch.nn.Linear(4, 4)(torch.randn(3, 4))
        parts = [torch.empty(3, 4) for _ in range(2)]
        with torch.set_grad_enabled(sys.argv[1] != "no_grad"):
            dist.all_gather(parts, features.detach())
        if sys.argv[1] == "put_back":
            parts[dist.get_rank()] = features
        (2 * (features @ torch.cat(parts).T).sum()).backward()
    """
    write_files(tmp_path, {"train.py": script})
    keys = {"script": "train.py", "world-size": 2, "rules": NO_DYNAMO}
    ways = ("detached", "put_back", "no_grad")
    checked = check_targets(tmp_path, {way: keys | {"args": [way]} for way in ways})
    assert [way for way in ways if checked[way].lines_of("dropped-gradient")] == ["detached"]


@pytest.mark.parametrize(
    ("loss", "is_noted"),
    [
        ("(errors * kept).sum() / kept.sum()", True),
        ("(errors * kept).sum() / int(kept.sum())", True),
        ("(errors * kept).sum() / kept.numel()", False),
    ],
)
def test_a_masked_mean_over_unequal_counts_is_noted(tmp_path, loss, is_noted):
    script = f"""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        errors = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))(torch.ones(4))
        kept = torch.arange(4) <= dist.get_rank()
        ({loss}).backward()
    """
    write_files(tmp_path, {"train.py": script})
    checked = check_targets(tmp_path, {"train.py": {"world-size": 2, "rules": NO_DYNAMO}})
    assert bool(checked["train.py"].lines_of("unequal-token-counts")) == is_noted


def test_bytes_that_differ_under_one_key_are_noted(tmp_path):
    script = """
        import torch.distributed as dist, torch.distributed.checkpoint as dcp
        dist.init_process_group("gloo")
        own = bytes([dist.get_rank()])
        dcp.save({"loader": own, f"sampler{own}": own, "settings": b"same"}, checkpoint_id="run")
    """
    write_files(tmp_path, {"train.py": script})
    checked = check_targets(tmp_path, {"train.py": {"world-size": 2, "rules": NO_DYNAMO}})
    (note,) = checked["train.py"].diagnostics
    assert note["message"] == "ranks 0 and 1 save different bytes under the key `loader`"
    assert (note["severity"], note["notes"]) == ("note", [])
