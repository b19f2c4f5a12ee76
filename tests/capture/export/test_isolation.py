"""No capture changes the next one."""

import json
import subprocess
import sys

from support.program import REPOSITORY, environment

DRIVER = """
import json, os, sys
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.utils import _pytree
from shardlens.jobs.export import job, paths
from shardlens.request import Request

def export_in_turn(subject, _, places):
    graphs = [paths.export_joint(subject, path, places) for path in ("dynamo", "strict", "dynamo")]
    registered = DTensorSpec in _pytree.SUPPORTED_NODES
    print(json.dumps([registered, *(graph.module.code for graph in graphs)]), flush=True)
    os._exit(0)

job.export_joint = export_in_turn
job.run(Request(job="export", script=sys.argv[1], world_size=2), lambda records: None)
"""


def test_glu_on_a_dtensor_is_captured_alike_after_a_strict_export(tmp_path):
    process = subprocess.run(
        [sys.executable, "-c", DRIVER, REPOSITORY / "tests/e2e/graph/scripts/function.py"],
        cwd=tmp_path,
        env=environment(PYTHONPATH=str(REPOSITORY / "capture")),
        capture_output=True,
        text=True,
    )
    assert process.stdout, process.stderr
    registered, before, _, after = json.loads(process.stdout)
    assert not registered
    assert "glu_backward" in before
    assert after == before
