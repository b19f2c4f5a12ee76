"""h5py opens its files in native code."""

import pytest

from support.program import check_targets, write_files
from support.worker import snapshot

SCRIPT = """
    import os, h5py, torch, torch.distributed as dist
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        os.makedirs("out")
        with h5py.File("out/log.h5", "w") as file, h5py.File("data.h5", "w") as data:
            file["loss"] = data["x"] = [1, 2]
        with h5py.File("out/log.h5", "a") as file:
            file["step"] = 3
    dist.barrier()
    with h5py.File("out/log.h5") as file:
        assert (file["loss"][1], file["step"][()]) == (2, 3)
    torch.ones(1, requires_grad=True).sum().backward()
"""


@pytest.mark.parametrize("without_namespaces", ["", "1"])
def test_it_writes_to_the_overlay(library, tmp_path, without_namespaces):
    library("h5py")
    write_files(tmp_path, {"train.py": SCRIPT, "data/data.h5": "the user's"})
    before = snapshot(tmp_path / "data")
    target = {"world-size": 2, "cwd": "data", "rules": {"graph-break": "off", "recompile": "off"}}
    variables = {"SHARDLENS_NO_NAMESPACES": without_namespaces}
    checked = check_targets(tmp_path, {"train.py": target}, env=variables)["train.py"]
    assert (checked.complete, checked.problems) == (True, [])
    assert snapshot(tmp_path / "data") == before
