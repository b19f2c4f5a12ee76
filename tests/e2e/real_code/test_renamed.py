"""A private name that a later torch has renamed is reported, whichever job misses it."""

import json

import pytest

from support.program import shardlens, write_files

SITECUSTOMIZE = """
from importlib.machinery import SourceFileLoader
RENAMED = {renamed!r}
get_code = SourceFileLoader.get_code
def get_renamed_code(loader, module):
    if module not in RENAMED:
        return get_code(loader, module)
    name = RENAMED[module]
    return compile(loader.get_source(module).replace(name, name + "_v2"), loader.path, "exec")
SourceFileLoader.get_code = get_renamed_code
"""
SCRIPT = """
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
mesh = init_device_mesh("cuda", (2,))
torch.manual_seed(0)
model = torch.nn.Linear(8, 8).cuda()
parallelize_module(model, mesh, ColwiseParallel(output_layouts=Replicate()))
model(torch.randn(4, 8, device="cuda")).square().mean().backward()
"""
FSDP = "torch.distributed.fsdp._fully_shard"
FOR_RECORDING = {"torch.nn.parallel.distributed": "_ddp_init_helper"}
FOR_DYNAMO = {"torch._dynamo.symbolic_convert": "log_graph_break"}
FOR_EXPORT = {"torch.utils.checkpoint": "_checkpoint_hook"}
FOR_SPEED = {
    f"{FSDP}._fsdp_common": "_chunk_with_empty",
    f"{FSDP}._fsdp_param": "_chunk_with_empty",
}


@pytest.fixture
def run(tmp_path):
    def run(renamed, command, *arguments):
        site = SITECUSTOMIZE.format(renamed=renamed)
        write_files(tmp_path, {"train.py": SCRIPT, "site/sitecustomize.py": site})
        target = () if command == "doctor" else ("train.py", "--world-size", 2)
        env = {"PYTHONPATH": str(tmp_path / "site")}
        return shardlens(command, *target, *arguments, cwd=tmp_path, env=env)

    return run


def notes_of(result):
    found = json.loads(result.stdout)["diagnostics"]
    assert {(each["rule"], each["severity"]) for each in found} == {("simulation-limit", "note")}
    return found


@pytest.mark.parametrize(
    ("renamed", "target", "loss"),
    [
        (FOR_RECORDING, "DistributedDataParallel._ddp_init_helper", "as the script's own"),
        (FOR_DYNAMO, "InstructionTranslatorBase.log_graph_break", "recompilations are missed"),
    ],
)
def test_a_check_without_an_essential_patch_is_not_complete(run, renamed, target, loss):
    result = run(renamed, "check", "--format", "json")
    (note,) = notes_of(result)
    assert f"{target}` is missing" in note["message"] and loss in note["notes"][0]
    assert result.returncode == 2 and not json.loads(result.stdout)["complete"]


def test_a_check_without_a_lesser_patch_says_so_and_is_complete(run):
    result = run(FOR_SPEED, "check", "--format", "json")
    (note,) = notes_of(result)
    assert "_chunk_with_empty` is missing" in note["message"] and "longer" in note["notes"][0]
    assert result.returncode == 0


def test_an_export_tells_what_it_lacks(run):
    result = run(FOR_EXPORT, "graph", "--export-path", "aot")
    assert "saves what the script would recompute" in result.stdout
    assert result.returncode == 2 and "_checkpoint_hook.__enter__` is missing" in result.stderr


def test_a_validation_without_an_essential_patch_is_not_complete(run):
    result = run(FOR_RECORDING, "validate", "--format", "json")
    assert any("_ddp_init_helper` is missing" in note["message"] for note in notes_of(result))
    assert result.returncode == 2
    assert json.loads(result.stdout)["targets"][0]["validation"]["verdict"] == "not_validated"


def test_doctor_finds_the_missing_targets_of_every_job(run):
    result = run(FOR_DYNAMO | FOR_EXPORT | FOR_SPEED, "doctor")
    lines = [line for line in result.stdout.splitlines() if line[6:].startswith("patches")]
    names = ("log_graph_break", "_checkpoint_hook", "_chunk_with_empty")
    states = {name: line[:5].strip() for line in lines for name in names if name in line}
    assert states == dict(zip(names, ("fault", "fault", "note"), strict=True))
    assert result.returncode == 2
