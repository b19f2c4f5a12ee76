"""A script that catches a limit of the simulation goes a way that no real job would."""

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.program import check_targets, write_files

SCRIPT = """
import sys, time, torch, torch.distributed as dist, torch.distributed.rpc as rpc
dist.init_process_group("gloo")
torch.ones(1, requires_grad=True).backward()
try:
    {}
except:
    {}
"""
RPC = "rpc.init_rpc('trainer')"
CASES = {
    "slow.py": ("time.sleep(3600)", "pass", "still running"),
    "goes_on.py": (RPC, "pass", "rpc"),
    "exits.py": (RPC, "sys.exit(0)", "rpc"),
    "fails.py": (RPC, "raise RuntimeError('training failed')", "rpc"),
}


@pytest.fixture(scope="module")
def checked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("caught")
    write_files(folder, {name: SCRIPT.format(*case[:2]) for name, case in CASES.items()})
    targets = {name: {"world-size": 16, "rules": NO_DYNAMO} for name in CASES}
    targets["slow.py"] |= {"world-size": 1, "timeout": 5}
    return check_targets(folder, targets)


@pytest.mark.parametrize("name", CASES)
def test_the_run_is_incomplete_at_the_line_of_the_limit(checked, name):
    assert not checked[name].complete
    [found] = checked[name].diagnostics
    assert (found["rule"], found["line"]) == ("simulation-limit", 5)
    assert CASES[name][2] in found["message"]
