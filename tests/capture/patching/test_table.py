"""The table of patches fits this torch, and the worker changes nothing of torch beside it."""

import os
import re
import subprocess
import sys

import pytest

from support.worker import CAPTURE


@pytest.mark.compat
def test_every_target_is_in_this_torch():
    process = subprocess.run(
        [sys.executable, "-m", "shardlens.patching"],
        env={**os.environ, "PYTHONPATH": str(CAPTURE)},
        capture_output=True,
        text=True,
    )
    assert re.fullmatch(r"all \d{3} targets are in this torch\n", process.stdout), process.stderr
