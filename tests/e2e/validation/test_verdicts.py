"""`shardlens validate` passes correct scripts, and names the line of each fault."""

import json

import pytest

from support.backend import assert_diverges, assert_passed, validate_targets, verdict_of
from support.program import CASES, WORKLOADS, write_files
from support.variants import PRELUDE, VARIANTS, faulty_lines, write_variants

EXPECTED = json.loads((CASES / "expected.json").read_text(encoding="utf-8"))
CORRECT = [name for name, case in EXPECTED.items() if case["rule"] is None]
FAULTY = [
    "fused_gate_up.py",
    "local_scale_kernel.py",
    "manual_row_linear.py",
    "metric_item.py",
    "per_rank_batches.py",
    "zero_padding_rows.py",
]
USUAL_VARIANTS = ["halved_in_bf16", "dropout_on_replicas", "custom_op", "pipeline", "experts"]
USUAL_VARIANTS += ["gathered_on_access", "summed_on_access", "unsharded_ahead"]
BACKENDS = ["lockstep", "gloo"]
NEEDS_TWO_RANKS = """
assert mesh.size() == 2
distribute_tensor(torch.arange(8.0), mesh, [Shard(0)]).square()
"""
STAGES_WITH_A_GAP = """
layer, x = nn.Linear(8, 8), torch.randn(4, 8)
dist.recv(x, 0) if rank else dist.send(layer(x).detach().tanh(), 1)
layer(x) if rank else None
"""
MAKES_A_FOLDER = """
import os
if rank == 0:
    os.mkdir("checkpoints")
distribute_tensor(torch.arange(8.0), mesh, [Shard(0)]).square().sum().full_tensor()
"""


def case_targets(names):
    return {n: {"script": CASES / n, "world-size": EXPECTED[n]["world_size"]} for n in names}


def decoder(*arguments):
    return {"script": WORKLOADS / "decoder.py", "world-size": 8, "args": list(arguments)}


def assert_variant(found, name):
    assert_passed(found[name])
    assert_diverges(found[f"{name}_faulty"], faulty_lines(name))


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verdicts")
    targets = case_targets(CORRECT + FAULTY) | write_variants(folder, USUAL_VARIANTS)
    targets["pipeline_alone"] = {"script": "pipeline.py", "world-size": 2}
    write_files(folder, {"makes_a_folder.py": PRELUDE + MAKES_A_FOLDER})
    write_files(folder, {"two_stages_with_a_gap.py": PRELUDE + STAGES_WITH_A_GAP})
    targets["makes_a_folder.py"] = targets["two_stages_with_a_gap.py"] = {"world-size": 2}
    return validate_targets(folder, targets | {"decoder": decoder()})


@pytest.mark.parametrize("name", [*CORRECT, "decoder"])
def test_a_correct_case_passes(name, found):
    assert_passed(found[name])
    assert {"operations", "unsharded"} <= set(found[name].target["validation"]["oracles"])


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_case_fails_at_its_line(name, found):
    assert_diverges(found[name], EXPECTED[name]["lines"])


@pytest.mark.parametrize("name", USUAL_VARIANTS)
def test_a_fault_is_found_at_its_line_and_its_mended_form_passes(name, found):
    assert_variant(found, name)


def test_a_finding_tells_rank_module_values_and_the_size_of_the_error(found):
    (finding,) = found["halved_in_bf16_faulty"].diagnostics
    assert "expected" in finding["message"] and "found" in finding["message"]
    assert finding["label"].startswith(f"on rank {finding['ranks'][0]}, at element [")
    assert "2 times the expected one" in finding["notes"][0]
    assert "in module `0`" in finding["notes"]


def test_a_pipeline_needs_no_reference(found):
    assert_passed(found["pipeline_alone"])
    assert (
        "the pipeline's joined stages"
        in found["pipeline_alone"].target["validation"]["details"][-1]
    )


def test_what_was_not_compared_does_not_pass(found):
    checked = found["two_stages_with_a_gap.py"]
    assert verdict_of(checked) == "partial" and not checked.diagnostics
    assert checked.target["validation"]["details"][-1].startswith("not validated: the pipeline")


def test_strict_refuses_a_partial_validation(tmp_path):
    write_files(tmp_path, {"train.py": PRELUDE + NEEDS_TWO_RANKS})
    checked = validate_targets(tmp_path, {"train.py": {"world-size": 2}}, "--strict")["train.py"]
    assert verdict_of(checked) == "partial" and not checked.complete


def test_each_run_of_the_script_finds_the_files_as_they_were(found):
    assert_passed(found["makes_a_folder.py"])
    assert (
        "the script on one rank" in found["makes_a_folder.py"].target["validation"]["details"][-1]
    )


@pytest.mark.compat
def test_gloo_carries_every_kind_of_collective(tmp_path):
    targets = case_targets(["clean_fsdp2_tp.py", "fused_gate_up.py"])
    variants = write_variants(tmp_path, ["pipeline", "experts"])
    targets |= {name: variants[name] for name in ("pipeline", "experts")}
    found = validate_targets(tmp_path, targets, "--backend", "gloo")
    assert_diverges(found.pop("fused_gate_up.py"), [16])
    for checked in found.values():
        assert_passed(checked)
        assert "(gloo, cpu)" in checked.target["validation"]["details"][0]


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_case_and_the_decoder(backend, tmp_path):
    correct = case_targets(CORRECT) | {"fsdp": decoder(), "plain": decoder("--no-fsdp")}
    found = validate_targets(tmp_path, correct | case_targets(FAULTY), "--backend", backend)
    for name in correct:
        assert_passed(found[name])
    for name in FAULTY:
        assert_diverges(found[name], EXPECTED[name]["lines"])


@pytest.mark.slow
@pytest.mark.parametrize("backend", BACKENDS)
def test_every_variant(backend, tmp_path):
    found = validate_targets(tmp_path, write_variants(tmp_path, VARIANTS), "--backend", backend)
    for name in VARIANTS:
        assert_variant(found, name)
