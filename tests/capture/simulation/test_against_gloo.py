"""A simulated rank 0 does what a real one does: the same ops, placements, shapes and collectives.

A script for CUDA differs in the ways that docs/compatibility.md lists, which tests/gpu checks.
"""

import json
import re

import pytest
import torch

from support.accounts import CUDA_BEHAVIOURS, Job, simulate, witness
from support.program import CASES, WORKLOADS

# Real ranks would hang, or the script traces itself and cannot be watched.
LEFT_OUT = ("save_after_training.py", "save_on_main_rank.py", "export_tp_mlp.py")
CASE_JOBS = {
    name: Job(CASES / name, case["world_size"])
    for name, case in json.loads((CASES / "expected.json").read_text()).items()
    if name not in LEFT_OUT
}
DECODER = Job(WORKLOADS / "decoder.py", 4, ("--tp", "2", "--device", "cpu"))
BEHAVIOURS = ("attention", "refused_attention", "dropout", "random_state", "all_to_all")
BEHAVIOURS += ("rms_norm", "foreach", "autocast")


def behaviour(name, device):
    return Job(CUDA_BEHAVIOURS, 2, (name, device))


@pytest.fixture(scope="module")
def real_cases(tmp_path_factory):
    return witness(tmp_path_factory.mktemp("cases"), CASE_JOBS.values())


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    jobs = [DECODER, *(behaviour(name, "cpu") for name in BEHAVIOURS)]
    return witness(tmp_path_factory.mktemp("workloads"), jobs)


@pytest.fixture
def simulated(torch_worker, tmp_path):
    return lambda job: simulate(torch_worker, tmp_path, job)


@pytest.mark.parametrize("name", CASE_JOBS)
def test_a_case_runs_as_on_gloo(name, real_cases, simulated):
    found, expected = simulated(CASE_JOBS[name]), real_cases[CASE_JOBS[name]]
    assert found.events == expected.events
    assert found.error == expected.error


@pytest.mark.compat
def test_the_decoder_runs_as_on_gloo(real, simulated):
    assert simulated(DECODER).events == real[DECODER].events
    for_cuda = simulated(DECODER._replace(args=("--tp", "2")))
    assert len(for_cuda.collectives) >= 34
    (of_random_state,) = (event for event in for_cuda.collectives if "(u8[16])" in event)
    assert of_random_state == "c10d.broadcast_.default(u8[16]) among [0, 1, 2, 3]"
    assert [e for e in for_cuda.collectives if e != of_random_state] == real[DECODER].collectives


@pytest.mark.compat
@pytest.mark.parametrize("name", BEHAVIOURS)
def test_only_a_script_for_cuda_gets_its_behaviours(name, real, simulated):
    on_gloo = real[behaviour(name, "cpu")]
    on_cpu, on_cuda = simulated(behaviour(name, "cpu")), simulated(behaviour(name, "cuda"))
    assert (on_cpu.events, on_cpu.error) == (on_gloo.events, on_gloo.error)
    assert on_cpu.output.endswith(on_gloo.output)
    assert on_cuda != on_cpu
    # The oldest torch refuses to drop out of a Partial tensor, on any device.
    refused = name == "dropout" and "with Partial is not supported" in (on_gloo.error or "")
    assert (on_cuda.error is not None) == (refused or name == "foreach")


@pytest.mark.compat
def test_attention_takes_the_kernel_that_torch_prefers(simulated):
    account = simulated(behaviour("default_attention", "cuda"))
    kernels = {re.match(r"aten._scaled_dot_product_([a-z]+)|", e)[1] for e in account.events}
    has_cudnn = torch.backends.cudnn.is_available()
    assert account.error is None
    assert kernels == {None, "cudnn" if has_cudnn else "flash"}
