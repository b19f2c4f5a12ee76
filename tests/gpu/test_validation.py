"""Validation on real GPUs. With fewer GPUs than ranks, NCCL's ranks share them."""

import subprocess
import sys

import pytest

from support.backend import assert_diverges, assert_passed, validate_targets
from support.program import CASES, WORKLOADS
from support.variants import faulty_lines, write_variants

MODES = {
    "lockstep": ["--device", "cuda"],
    "lockstep_graph": ["--device", "cuda", "--cuda-graph"],
    "nccl": ["--backend", "nccl"],
    "nccl_graph": ["--backend", "nccl", "--cuda-graph"],
}


@pytest.fixture(scope="session")
def gpus():
    count = "import torch; print(torch.cuda.device_count())"
    found = int(subprocess.check_output([sys.executable, "-c", count]))
    if not found:
        pytest.skip(f"the torch of {sys.executable} sees no GPU")
    return found


def assert_ran_as(checked, mode):
    validation = checked.target["validation"]
    assert (validation["backend"], validation["device"]) == (mode.partition("_")[0], "cuda")
    assert ("cuda_graph" in validation["oracles"]) == mode.endswith("graph")


def assert_variants(folder, names, *arguments):
    found = validate_targets(folder, write_variants(folder, names, "--cuda"), *arguments)
    for name in names:
        assert_passed(found[name])
        assert_diverges(found[f"{name}_faulty"], faulty_lines(name))
    return found


@pytest.mark.parametrize("mode", MODES)
def test_the_decoder_passes(mode, gpus, tmp_path):
    ranks = 8 if gpus >= 8 or mode.startswith("lockstep") else 4
    target = {"script": WORKLOADS / "decoder.py", "world-size": ranks, "args": ["--tp", "2"]}
    (checked,) = validate_targets(tmp_path, {"decoder": target}, *MODES[mode]).values()
    assert_passed(checked)
    assert_ran_as(checked, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["fused_qkv", "halved_in_bf16"])
def test_a_fault_is_found_at_its_line_and_its_mended_form_passes(name, mode, gpus, tmp_path):
    assert_ran_as(assert_variants(tmp_path, [name], *MODES[mode])[name], mode)


@pytest.mark.parametrize("mode", ["lockstep", "nccl"])
@pytest.mark.parametrize("name", ["pipeline", "experts"])
def test_messages_and_uneven_all_to_all_run(name, mode, gpus, tmp_path):
    assert_variants(tmp_path, [name], *MODES[mode])


@pytest.mark.parametrize("name", ["dropout_on_replicas", "flex_attention", "custom_op"])
def test_other_kernels_run(name, gpus, tmp_path):
    assert_variants(tmp_path, [name], "--device", "cuda")


def test_a_script_for_the_cpu_is_executed_on_the_gpu(gpus, tmp_path):
    targets = {name: {"script": CASES / f"{name}.py"} for name in ("clean_fsdp2", "fused_gate_up")}
    found = validate_targets(tmp_path, targets, "--world-size", 2, "--device", "cuda")
    assert_passed(found["clean_fsdp2"])
    assert_diverges(found["fused_gate_up"], [16])


@pytest.mark.parametrize("mode", ["lockstep", "nccl"])
def test_exported_graphs_run(mode, gpus, tmp_path):
    target = write_variants(tmp_path, ["fused_qkv"], "--cuda")["fused_qkv"]
    (checked,) = validate_targets(
        tmp_path, {"a": target}, "--source=exported", *MODES[mode]
    ).values()
    assert_passed(checked)
    assert "exported" in checked.target["validation"]["oracles"]
