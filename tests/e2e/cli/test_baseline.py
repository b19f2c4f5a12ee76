"""The gate on communication, on the decoder. Runs come from the cache where nothing changed."""

import json
import shutil

import pytest

from support.program import WORKLOADS, shardlens, write_targets

DECODER = (WORKLOADS / "decoder.py").read_text()
PLAN = '"blocks.*.feed_forward.gate": ColwiseParallel(use_local_output=False)'
GATHERING_PLAN = PLAN.replace("(", "(output_layouts=Replicate(), ")
TARGETS = {"tiny": {"script": "decoder.py", "world-size": 2, "args": ["--tp", "2", "--no-fsdp"]}}


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recorded")
    (folder / "decoder.py").write_text(DECODER)
    write_targets(folder, TARGETS)
    result = shardlens("check", "--baseline", "baseline.json", "--update-baseline", cwd=folder)
    assert result.returncode == 0, result.stdout + result.stderr
    return folder


def test_a_new_all_gather_fails_at_its_line_although_all_lines_moved(recorded, tmp_path):
    shutil.copytree(recorded, tmp_path, dirs_exist_ok=True)
    changed = "\n\n" + DECODER.replace(PLAN, GATHERING_PLAN)
    (tmp_path / "decoder.py").write_text(changed)
    result = shardlens("check", "--baseline", "baseline.json", "--format", "json", cwd=tmp_path)
    assert result.returncode == 1
    errors = [d for d in json.loads(result.stdout)["diagnostics"] if d["severity"] == "error"]
    assert {error["rule"] for error in errors} == {"communication-regression"}
    (forward,) = [error for error in errors if "forward" in error["message"]]
    assert forward["message"].startswith("2 new forward all_gathers of 384 KiB each on `tp`")
    assert changed.split("\n")[forward["line"] - 1][forward["column"] - 1 :].startswith("self.gate")
    assert (tmp_path / "baseline.json").read_text() == (recorded / "baseline.json").read_text()


def test_a_project_as_people_save_it_has_the_same_baseline(recorded, tmp_path):
    """Blank lines, CRLF, marks, a coding line, accents, links, and a call from a subfolder."""

    def save(path, text):
        path.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())

    project = tmp_path / "mon modèle"
    (project / "sub folder").mkdir(parents=True)
    (tmp_path / "link").symlink_to(project)
    save(project / "decoder.py", "# coding: utf-8\n" + DECODER.replace(":\n", ":\n\n"))
    save(project / "shardlens.toml", (recorded / "shardlens.toml").read_text())
    save(project / "kept.json", (recorded / "baseline.json").read_text())
    (project / "baseline.json").symlink_to("kept.json")

    call = ("check", "--baseline", "../baseline.json")
    result = shardlens(*call, cwd=tmp_path / "link" / "sub folder")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "baseline: the same traffic" in result.stdout
    assert shardlens(*call, "--update-baseline", cwd=project / "sub folder").returncode == 0
    assert (project / "baseline.json").is_symlink()
    assert (project / "kept.json").read_bytes() == (recorded / "baseline.json").read_bytes()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda text: text[: len(text) // 2], "damaged"),
        (lambda text: "", "damaged"),
        (lambda text: text.replace('baseline": 2', 'baseline": 3'), "version 3"),
    ],
)
def test_a_damaged_or_newer_file_is_left_as_it_is(recorded, tmp_path, spoil, cause):
    file = tmp_path / "baseline.json"
    file.write_text(spoiled := spoil((recorded / "baseline.json").read_text()))
    result = shardlens("check", "--baseline", file, "--update-baseline", cwd=recorded)
    assert result.returncode == 2
    assert cause in result.stderr
    assert file.read_text() == spoiled


def test_an_unknown_target_is_no_pass_and_an_update_keeps_the_others(recorded, tmp_path):
    file = tmp_path / "baseline.json"
    file.write_text((recorded / "baseline.json").read_text().replace('"tiny"', '"other"'))
    result = shardlens("check", "--baseline", file, cwd=recorded)
    assert result.returncode == 2
    assert "no entry for `tiny` on 2 ranks" in result.stderr
    assert shardlens("check", "--baseline", file, "--update-baseline", cwd=recorded).returncode == 0
    assert [entry["name"] for entry in json.loads(file.read_text())["targets"]] == ["other", "tiny"]


def test_a_suppressed_exception_does_not_pass_the_gate(recorded, tmp_path):
    shutil.copytree(recorded, tmp_path, dirs_exist_ok=True)
    (tmp_path / "decoder.py").write_text("raise ValueError  # shardlens: ignore[runtime-error]\n")
    result = shardlens("check", "--baseline", "baseline.json", cwd=tmp_path)
    assert result.returncode == 2
    assert "the baseline was not compared" in result.stderr


def test_several_scripts_and_world_sizes_and_no_baseline_of_a_broken_run(tmp_path):
    (tmp_path / "good.py").write_text(
        "import torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "dist.all_reduce(torch.ones(dist.get_world_size()))\n"
    )
    (tmp_path / "bad.py").write_text("raise ValueError('no')\n")
    call = "check good.py bad.py --world-size 1,2 --format json --baseline b.json --update-baseline"
    result = shardlens(*call.split(), cwd=tmp_path)
    assert result.returncode == 2
    assert not (tmp_path / "b.json").exists()
    output = json.loads(result.stdout)
    assert [target["world_size"] for target in output["targets"]] == [1, 2, 1, 2]
    names = [target["name"] for target in output["targets"]]
    assert len(set(names)) == 4
    assert [found["targets"] for found in output["diagnostics"]] == [names[2:]]
    assert [row["bytes"] for row in output["collectives"] if row["target"] == names[1]] == [8]
