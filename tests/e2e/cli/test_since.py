"""`check --since`, on a real checkout."""

import re

from support.program import commit_all, shardlens, write_files, write_targets

TRAIN = """
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    from loss import loss_of

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    weight = distribute_tensor(torch.ones(256, requires_grad=True), mesh, [Shard(0)])
    loss_of(weight).backward()
"""
LOSS = "def loss_of(weight):\n    return weight.to_local().sum()\n"


def test_the_jobs_summary_lists_what_an_edit_changed(tmp_path):
    project = tmp_path / "my $(project)"
    write_files(project, {"train.py": TRAIN, "loss.py": LOSS, "settings.json": "1"})
    write_targets(project, {"train.py": {"world-size": 2}})
    unborn = shardlens("check", "--since", "HEAD", cwd=project)
    assert (unborn.returncode, "not in a Git checkout" in unborn.stderr) == (2, True)
    commit_all(project, "Keep the loss local")
    unknown = shardlens("check", "--since=--output=x", cwd=project)
    assert (unknown.returncode, "no commit `--output=x`" in unknown.stderr) == (2, True)

    write_files(project, {"loss.py": LOSS.replace("to_local", "full_tensor"), "settings.json": "2"})
    page = tmp_path / "summary.md"
    options = {"cwd": project, "env": {"GITHUB_STEP_SUMMARY": str(page)}}
    result = shardlens("check", "--since", "HEAD", "--format", "github", **options)
    assert result.returncode == 0, result.stdout + result.stderr
    summary = page.read_text().replace("\\", "")
    assert (
        "Keep the loss local; the changes to these files are in both runs: settings.json" in summary
    )
    assert "+ 1 forward all_gather on tp, 1 KiB each, by <code>weight.full_tensor()" in summary
    assert "peak memory:" in summary
    assert re.search(r"estimated step on h100: .* -(>|&gt;) .* \(\+", summary)
