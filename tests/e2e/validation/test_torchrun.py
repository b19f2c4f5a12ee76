"""Started by torchrun, `shardlens validate` uses its ranks."""

import json
import socket
import subprocess
import sys

import pytest

from support.backend import share_backend
from support.program import CASES, PROGRAM, environment, write_files


def start(script, *options):
    share_backend()
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options, "--no-python"]
    return subprocess.Popen(
        [*torchrun, PROGRAM, "validate", script, "--format", "json", "--fail-on", "never"],
        cwd=CASES,
        env=environment(),
        stdout=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    with process:
        output = process.communicate(timeout=600)[0]
    assert process.returncode == 0
    return output


def test_rank_0_alone_prints_the_finding():
    options = ("--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2")
    output = json.loads(output_of(start("fused_gate_up.py", *options)))
    (target,), (found,) = output["targets"], output["diagnostics"]
    assert (target["world_size"], target["validation"]["backend"]) == (2, "gloo")
    assert (found["rule"], found["line"]) == ("wrong-result", 16)


@pytest.mark.slow
@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_the_ranks_may_belong_to_several_launchers(tmp_path, address):
    on_two_hosts = """
import os
if os.environ["WORLD_SIZE"] == "4":
    host, local_rank = divmod(int(os.environ["RANK"]), 2)
    found = [os.environ[name] for name in ("GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
    assert found == [str(host), str(local_rank), "2"], found
"""
    write_files(tmp_path, {"a.py": (CASES / "clean_fsdp2_tp.py").read_text() + on_two_hosts})
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    options = (
        "--nnodes=2",
        "--nproc-per-node=2",
        f"--master-addr={address}",
        f"--master-port={port}",
    )
    nodes = [start(tmp_path / "a.py", *options, f"--node-rank={node}") for node in range(2)]
    first, second = map(output_of, nodes)
    assert json.loads(first)["targets"][0]["validation"]["verdict"] == "passed" and not second
