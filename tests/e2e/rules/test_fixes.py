"""Each quick fix is applied, and the script is checked again."""

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.program import check_targets

pytestmark = pytest.mark.compat

HEAD = """\
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2,))
torch.manual_seed(0)
x = distribute_tensor(torch.randn(4, 8), mesh, [Shard(0)])
gain = nn.Parameter(distribute_tensor(torch.ones(8), mesh))
weight = nn.Parameter(distribute_tensor(torch.ones(8, 8), mesh, [Shard(0)]))
"""

# For each script, its statements as they are written and as the first fix of each leaves them.
SCRIPTS = {
    "gradients.py": [
        (
            "y = x.to_local() * gain.to_local()",
            "y = x.to_local() * gain.to_local(grad_placements=[Partial()])",
        ),
        (
            "z = x.to_local() @ weight.full_tensor(grad_placements=None)",
            "z = x.to_local() @ weight.full_tensor(grad_placements=[Partial()])",
        ),
        2 * ("DTensor.from_local(y + z, mesh, [Shard(0)]).square().sum().backward()",),
    ],
    "reads.py": [
        ("print('é', x.sum().item())", "print('é', x.sum().full_tensor().item())"),
        ("print(float(2 * x.mean()))", "print(float((2 * x.mean()).full_tensor()))"),
        ("print(x.sum(0).to_local().tolist())", "print(x.sum(0).full_tensor().tolist())"),
        ("y = x.sin()[:-1]", "y = x.sin().redistribute(placements=[Replicate()])[:-1]"),
    ],
    "waits.py": [
        2 * ("y = x.to_local()\nwork = torch.distributed.all_reduce(y, async_op=True)",),
        ("y /= 2", "work.wait()\ny /= 2"),
    ],
    "comments.py": [
        (
            "parallelize_module(nn.ModuleDict({'up': nn.Linear(8, 8)}), mesh, {'upp': ColwiseParallel()})",  # noqa: E501
            "parallelize_module(nn.ModuleDict({'up': nn.Linear(8, 8)}), mesh, {'up': ColwiseParallel()})",  # noqa: E501
        ),
        (
            "y = DTensor.from_local(\n    x.to_local(), mesh\n)",
            "y = DTensor.from_local(\n    x.to_local(), mesh\n)"
            "  # shardlens: ignore[replica-divergence]",
        ),
        ("y = x.sin()  # shardlens: ignore[bad-view] why", "y = x.sin()"),
    ],
}


def apply(text, edits):
    lines = text.splitlines(keepends=True)

    def offset(line, column):
        return sum(map(len, lines[: line - 1])) + column - 1

    spans = {
        (offset(e["line"], e["column"]), offset(e["end_line"], e["end_column"]), e["replacement"])
        for e in edits
    }
    for begin, end, replacement in sorted(spans, reverse=True):
        text = text[:begin] + replacement + text[end:]
    return text


@pytest.fixture(scope="module")
def mended(tmp_path_factory):
    """For each script, its text after the fixes, and what is found in that."""
    folder = tmp_path_factory.mktemp("fixes")
    targets = {name: {"world-size": 2, "rules": NO_DYNAMO} for name in SCRIPTS}
    texts = {name: HEAD + "".join(f"{old}\n" for old, _ in SCRIPTS[name]) for name in SCRIPTS}
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    for name, result in check_targets(folder, targets).items():
        edits = [edit for found in result.diagnostics for edit in found["fixes"][0]["edits"]]
        texts[name] = apply(texts[name], edits)
        (folder / name).write_text(texts[name], encoding="utf-8")
    return {name: (texts[name], result) for name, result in check_targets(folder, targets).items()}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_fixes_change_what_they_should(mended, name):
    assert mended[name][0].endswith("".join(f"\n{new}" for _, new in SCRIPTS[name]) + "\n")


@pytest.mark.parametrize("name", SCRIPTS)
def test_nothing_is_found_afterwards(mended, name):
    assert mended[name][1].complete
    assert mended[name][1].diagnostics == []
