"""The simulation of CUDA against a real GPU (docs/compatibility.md, "CUDA behaviours")."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from support.accounts import CUDA_BEHAVIOURS, Job, simulate, witness
from support.program import WORKLOADS, check_targets, write_files
from support.worker import Worker

BEHAVIOURS = """attention masked_attention default_attention refused_attention dropout random_state
    all_to_all rms_norm foreach histogram autocast"""
JOBS = {name: Job(CUDA_BEHAVIOURS, 2, (name, "cuda")) for name in BEHAVIOURS.split()}
DECODER = Job(WORKLOADS / "decoder.py", 8)


@pytest.fixture(scope="module", autouse=True)
def needs_gpu():
    probe = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    if subprocess.run([sys.executable, "-c", probe]).returncode:
        pytest.skip("there is no CUDA device")


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return witness(tmp_path_factory.mktemp("real"), [*JOBS.values(), DECODER], gpu=True)


@pytest.fixture(scope="module")
def worker():
    with Worker(checked=False) as started:
        yield started


@pytest.mark.parametrize("name", JOBS)
def test_the_simulation_does_what_the_gpu_does(name, real, worker, tmp_path):
    simulated, expected = simulate(worker, tmp_path, JOBS[name]), real[JOBS[name]]
    assert simulated.events == expected.events
    assert simulated.error == expected.error
    assert simulated.output.endswith(expected.output)


def test_the_decoder_communicates_as_on_the_gpu(real, worker, tmp_path):
    assert simulate(worker, tmp_path, DECODER).collectives == real[DECODER].collectives


def most_memory_during(work):
    """Returns the result, and by how many MiB the GPUs' used memory rose."""

    def used():
        query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
        return sum(map(int, subprocess.check_output(query).split()))

    samples = [used()]
    with ThreadPoolExecutor() as pool:
        running = pool.submit(work)
        while not wait([running], 0.05).done:
            samples.append(used())
    return running.result(), max(samples) - samples[0]


def test_a_capture_takes_no_gpu_memory(tmp_path):
    script = """
        import time, torch
        torch.cuda.set_device(0)
        model = torch.nn.Linear(16384, 16384).cuda()
        with torch.cuda.stream(torch.cuda.Stream()):
            model(torch.ones(8, 16384, pin_memory=True).to("cuda")).sum().backward()
        torch.cuda.synchronize()
        time.sleep(2)
    """
    write_files(tmp_path, {"train.py": script})
    targets = {"train.py": {"world-size": 1, "env": {"CUDA_VISIBLE_DEVICES": "0"}}}
    checked, taken = most_memory_during(lambda: check_targets(tmp_path, targets))
    assert checked["train.py"].complete
    assert taken == 0
    really = [sys.executable, tmp_path / "train.py"]
    assert most_memory_during(lambda: subprocess.run(really, check=True))[1] > 2048
