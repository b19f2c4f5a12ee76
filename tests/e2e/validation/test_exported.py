"""`validate --source exported` and `--pass`."""

import pytest

from support.backend import assert_diverges, assert_passed, validate_targets, verdict_of
from support.program import CASES, WORKLOADS, write_files
from support.variants import PRELUDE

BRANCHES = """
class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        scale = 1 if OK or not torch.compiler.is_compiling() else 2
        return self.left(x).tanh() * self.right(x) * scale

style = ColwiseParallel(output_layouts=Replicate())
model = parallelize_module(Branches(), mesh, {"left": style, "right": style})
output = model(torch.randn(4, 8, requires_grad=True))
output.sum().backward()
"""


def graphs_of(checked):
    details = checked.target["validation"]["details"]
    executed = [line for line in details if line.startswith("executed")]
    return [line.split(" of the ")[1].split(" on ")[0] for line in executed]


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    write_files(folder, {"a.py": PRELUDE + BRANCHES})
    targets = {"correct": {"script": "a.py"}, "faulty": {"script": "a.py", "args": ["--fault"]}}
    return validate_targets(folder, targets, "--world-size", 2, "--pass", "bucket")


def test_the_joint_the_bucketed_and_the_partitioned_graph_run(found):
    assert_passed(found["correct"])
    assert graphs_of(found["correct"]) == [
        "recorded graph",
        "joint graph",
        "joint graph after the bucket pass",
        "partitioned graph",
    ]


def test_a_graph_that_differs_from_eager_code_fails_at_the_call(found):
    call = (PRELUDE + BRANCHES).splitlines().index("output.sum().backward()")
    assert_diverges(found["faulty"], [call])
    assert "in the joint graph" in found["faulty"].diagnostics[0]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bucket", "prefetch"])
def test_the_decoder_runs_after_a_pass_and_fsdp_is_not_exported(name, tmp_path):
    decoder = {"script": WORKLOADS / "decoder.py", "args": ["--no-fsdp", "--tp", "2"]}
    targets = {"decoder": decoder, "fsdp": {"script": CASES / "clean_fsdp2.py"}}
    found = validate_targets(tmp_path, targets, "--world-size=2", "--pass", name, "--backend=gloo")
    assert_passed(found["decoder"])
    assert f"joint graph after the {name} pass" in graphs_of(found["decoder"])
    assert verdict_of(found["fsdp"]) == "partial"
