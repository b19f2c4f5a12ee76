"""What `./dev demo` shows."""

import json

import pytest

from support.program import REPOSITORY, shardlens


@pytest.mark.compat
def test_the_example_has_its_three_faults_and_no_other():
    call = "check docs/examples/train.py --world-size 4 --format json"
    output = json.loads(shardlens(*call.split(), cwd=REPOSITORY).stdout)
    assert output["complete"]
    lines = (REPOSITORY / "docs/examples/train.py").read_text().split("\n")
    found = [d for d in output["diagnostics"] if d["severity"] != "note"]
    causes = {
        "wrong-gradient": "self.gain.to_local()",
        "implicit-collective": ".topk(",
        "collective-mismatch": "full_tensor()",
    }
    assert sorted(d["rule"] for d in found) == sorted(causes)
    assert all(causes[d["rule"]] in lines[d["line"] - 1] for d in found)
