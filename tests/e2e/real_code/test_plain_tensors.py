"""Hovers say how a plain tensor lies on the ranks: as declared with spmd_types, or as inferred."""

import json
import os
import re

import pytest
import torch

from support.program import check_targets, shardlens, write_files
from support.traffic import WITHOUT_DYNAMO, assert_clean

SCRIPT = """
    import spmd_types as spmd
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
    torch.manual_seed(0)
    weight = distribute_tensor(torch.randn(8, 4), mesh, [Shard(0)]).to_local()
    whole = torch.randn(2, 4, device="cuda")
    features = whole @ weight.T
    term = DTensor.from_local(features @ weight, mesh, [Partial()]).to_local()
    total = term.clone()
    dist.all_reduce(total, group=mesh.get_group())
    print(total.shape)
    declared = torch.ones(3)
    spmd.assert_type(declared, {mesh.get_group(): spmd.V})
"""


def test_hovers_show_declared_types_and_inferred_variance(library, tmp_path):
    library("spmd_types")
    write_files(tmp_path, {"train.py": SCRIPT})
    done = shardlens("report", "train.py", "--world-size", 2, "-o", "page.html", cwd=tmp_path)
    assert (tmp_path / "page.html").exists(), done.stderr
    strings = re.findall(r'"text":("(?:[^"\\]|\\.)*")', (tmp_path / "page.html").read_text())
    hovers = [json.loads(text) for text in strings]

    def shown(name):
        return "\n".join(hover for hover in hovers if hover.startswith(f"{name}: "))

    assert "inferred the same on tp" in shown("whole")
    assert "inferred sharded along dim 1 on tp" in shown("features")
    assert "inferred a pending sum on tp" in shown("term")
    assert "inferred the same on tp" in shown("total")
    assert re.search(r"spmd +\w+: V", shown("declared"))


def test_torch_finds_the_packages_on_a_targets_own_path(library, tmp_path):
    library("spmd_types")
    if not hasattr(torch.distributed, "_is_spmd_types_available"):
        pytest.skip("this torch does not look for spmd_types")
    script = """
        import torch
        from torch.distributed.fsdp._fully_shard import _fsdp_param
        assert _fsdp_param.spmd.V
        torch.ones(2, requires_grad=True).sum().backward()
    """
    write_files(tmp_path, {"train.py": script})
    target = {"world-size": 1, "env": {"PYTHONPATH": os.environ["PYTHONPATH"]}, **WITHOUT_DYNAMO}
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH")
        assert_clean(check_targets(tmp_path, {"train.py": target})["train.py"])
