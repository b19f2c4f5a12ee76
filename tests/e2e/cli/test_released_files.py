"""What users stored with each release still opens. tests/released has a folder for each."""

import json
import shutil

import pytest

from support.program import REPOSITORY, shardlens

RELEASES = sorted((REPOSITORY / "tests" / "released").iterdir())


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_its_configuration_opens_and_its_baseline_passes(release, tmp_path):
    shutil.copytree(release, tmp_path, dirs_exist_ok=True)
    done = shardlens("check", "train", "--baseline=baseline.json", "--format=json", cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    found = json.loads(done.stdout)["diagnostics"]
    assert {each["severity"] for each in found if each["rule"] == "graph-break"} == {"note"}
    assert (tmp_path / "baseline.json").read_bytes() == (release / "baseline.json").read_bytes()
