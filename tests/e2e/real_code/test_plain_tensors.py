"""Hovers say how a plain tensor lies on the ranks: as declared with spmd_types, or as inferred."""

import json
import re

from support.program import shardlens, write_files

SCRIPT = """
    import spmd_types as spmd
    import torch
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor

    mesh = init_device_mesh("cuda", (2,), mesh_dim_names=("tp",))
    torch.manual_seed(0)
    weight = distribute_tensor(torch.randn(8, 4), mesh, [Shard(0)]).to_local()
    whole = torch.randn(2, 4)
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
