"""`estimate` in the output of `check`, on real torch."""

import json
import re
from pathlib import Path

import pytest

from support.program import WORKLOADS, check_targets, shardlens, write_files, write_targets

TRAINING = Path(__file__).with_name("training.py")
EAGER = {"graph-break": "off", "recompile": "off"}
GIB = 1 << 30
ASKING = """
    import torch

    properties = torch.cuda.get_device_properties(0)
    told = properties.name, properties.total_memory >> 30, torch.cuda.get_device_capability()
    assert (*told, torch.cuda.device_count()) == ("Ours", 44, (8, 0), 1), told
    torch.linalg.inv(torch.eye(4, device="cuda", requires_grad=True)).sum().backward()
"""
HARDWARE = '[hardware.ours]\nlike = "a100-80gb"\nmemory = "44 GiB"\ndevice-name = "Ours"\n'


def training(way, *arguments, ranks=2, **keys):
    args = ["--way", way, *map(str, arguments)]
    return {"script": TRAINING, "args": args, "world-size": ranks, "rules": EAGER, **keys}


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("estimates")
    write_files(folder, {"asking.py": ASKING})
    targets = {
        "plain": training("plain", ranks=1),
        "compiled": training("compiled", ranks=1),
        "large": training("plain", "--batch", 200, ranks=1, gpu="a100-40gb"),
        "ddp": training("ddp"),
        "ddp-later": training("ddp", steps=2),
        "fsdp": training("fsdp"),
        "tp": training("tp"),
        "tp-in-part": training("tp-in-part"),
        "pipeline": training("pipeline", "--chunks", 2),
        "asking.py": {"world-size": 1, "gpu": "ours", "rules": EAGER},
    }
    write_targets(folder, targets)
    with (folder / "shardlens.toml").open("a") as configuration:
        configuration.write(HARDWARE)
    return folder


@pytest.fixture(scope="module")
def estimates(project):
    result = shardlens("check", "--format", "json", "--fail-on", "error", cwd=project)
    assert result.returncode == 0, result.stdout + result.stderr
    return {target["name"]: target["estimate"] for target in json.loads(result.stdout)["targets"]}


def test_a_step_takes_what_its_products_and_its_other_kernels_take(estimates):
    plain = estimates["plain"]
    flops = (4 * 6 - 1) * 2 * 8192 * 2048 * 8192
    assert plain["mfu"] == pytest.approx(flops / 989e12 / plain["step_seconds"])
    assert 0.3 < plain["mfu"] < 0.7
    assert (plain["gpu"], plain["fits"], plain["unknown_operators"]) == ("h100", True, [])
    assert plain["exposed_communication_seconds"] == 0
    assert plain["peak_memory"] < plain["reserved_bytes"] < 1.3 * plain["peak_memory"]


def test_compiling_shortens_only_what_can_be_fused(estimates):
    eager, compiled = (estimates[name]["kernel_seconds"] for name in ("plain", "compiled"))
    assert compiled["matmul"] == pytest.approx(eager["matmul"])
    assert 0 < compiled["fused"] < 0.7 * (eager["elementwise"] - compiled["elementwise"])


def test_a_step_that_is_too_large_does_not_fit(estimates):
    large = estimates["large"]
    assert (large["gpu"], large["fits"]) == ("a100-40gb", False)
    assert large["tensors"][0]["type"] == "bf16[200, 1024, 8192]"
    assert large["modules"][0]["module"].startswith("*")


def test_data_parallel_traffic_hides_behind_kernels_and_tensor_parallel_traffic_does_not(estimates):
    exposed = {name: each["exposed_communication_seconds"] for name, each in estimates.items()}
    all_gradients = 8 * 2048 * 8192 * 2 / 270e9
    # The last bucket is reduced while the others are copied back into the gradients.
    assert exposed["ddp"] < 0.4 * all_gradients
    assert 0 < exposed["fsdp"] < 0.7 * all_gradients
    assert exposed["tp"] > 0.8 * 7 * 8192 * 2048 * 2 / 270e9


def test_the_first_step_of_ddp_is_estimated_as_a_later_one(estimates):
    first, later = estimates["ddp"], estimates["ddp-later"]
    assert first["step_seconds"] == pytest.approx(later["step_seconds"], rel=0.02)


def test_a_pipeline_has_its_bubble(estimates):
    passes = estimates["plain"]["kernel_seconds"]["matmul"]
    # With two stages and two chunks, each stage is idle for the time of one chunk.
    assert estimates["pipeline"]["exposed_communication_seconds"] > passes / 2
    assert estimates["pipeline"]["step_seconds"] > 1.35 * estimates["plain"]["step_seconds"]


def test_samples_count_once_however_many_ranks_share_them(estimates):
    per_gpu = {"plain": 8, "ddp": 8, "fsdp": 8, "tp": 4, "tp-in-part": 4, "pipeline": 4}
    for name, samples in per_gpu.items():
        found = estimates[name]
        assert found["samples_per_second"] * found["step_seconds"] == pytest.approx(samples), name


def test_the_script_is_told_of_the_users_own_hardware(estimates):
    asking = estimates["asking.py"]
    assert (asking["gpu"], asking["capacity_bytes"]) == ("ours", 44 * GIB)
    assert asking["unknown_operators"] == ["linalg_inv_ex"]


def test_the_summary_and_the_timeline_tell_the_same_step(project, estimates):
    result = shardlens("check", "ddp", "--chrome-trace", "step.json", cwd=project)
    step = estimates["ddp"]["step_seconds"]
    assert f"estimate for h100: {step * 1000:.1f} ms a step, MFU" in result.stdout
    assert "buffers 256 MiB" in result.stdout
    assert "costliest lines: " in result.stdout
    events = json.loads((project / "step.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    assert {span["name"] for span in spans} >= {"mm", "all_reduce"}
    assert len({span["pid"] for span in spans}) == 2
    assert max(span["ts"] + span["dur"] for span in spans) == pytest.approx(step * 1e6, rel=0.01)


def test_the_summary_has_each_stage_and_is_headed_by_the_highest(project, estimates):
    summary = shardlens("check", "pipeline", cwd=project).stdout
    peaks = re.findall(r"stage (\d) \(rank \1\): \d+ collectives .*, peak memory (.*)", summary)
    highest = estimates["pipeline"]["rank"]
    assert len(peaks) == 2
    assert f"in 1 step, peak memory {peaks[highest][1]} on rank {highest}" in summary


@pytest.mark.slow
def test_llama_on_eight_gpus_is_close_to_its_published_run(tmp_path):
    env = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
    target = {"script": WORKLOADS / "llama.py", "gpu": "h100-96gb", "env": env, "rules": EAGER}
    found = check_targets(tmp_path, {"llama": target})["llama"].target["estimate"]
    assert found["tokens_per_second"] == pytest.approx(5605, rel=0.1)
    assert found["reserved_bytes"] == pytest.approx(49.59 * GIB, rel=0.05)
