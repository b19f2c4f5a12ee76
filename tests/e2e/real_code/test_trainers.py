"""DeepSpeed, Lightning and megatron-core, as PyPI has them."""

from pathlib import Path

import pytest

from support.backend import validate_targets, verdict_of
from support.program import CASES, check_targets
from support.traffic import WITHOUT_DYNAMO, assert_clean, calls_in_step

pytestmark = pytest.mark.slow
SCRIPTS = Path(__file__).with_name("scripts")
# The flag of overflow and the gradients' norm are reduced before the update.
ZERO = {"backward all_reduce": 1, "optimizer all_reduce": 2, "optimizer all_gather": 1}
GATHERED = {"forward all_gather": 1, "backward reduce_scatter": 1}
# Lightning's ranks agree in each step on whether they were told to stop.
STOP = {"forward broadcast": 1}
FSDP = {"forward all_gather": 2, "backward all_gather": 2, "backward reduce_scatter": 2}
# On tp, two for each of two layers and one for the embedding or the head. The loss adds three to
# the forward pass, and the gradients' bucket one to the backward pass.
MEGATRON = {"forward all_reduce": 8, "backward all_reduce": 6, "optimizer all_reduce": 1}
# By name: the library, the script and its arguments, the world size, and the collectives of a step.
TRAINERS = {
    "zero1": ("deepspeed", "zero.py 1", 2, ZERO),
    "zero2": ("deepspeed", "zero.py 2", 2, ZERO),
    "zero2_offload": ("deepspeed", "zero.py 2 --offload", 2, ZERO),
    "zero3": ("deepspeed", "zero.py 3", 2, GATHERED | {"optimizer all_reduce": 1}),
    "ddp": ("lightning", "lightning_module.py ddp", 2, STOP | {"backward all_reduce": 1}),
    "fsdp": ("lightning", "lightning_module.py fsdp", 2, STOP | FSDP),
    "model_parallel": (
        "lightning",
        "lightning_module.py model_parallel",
        4,
        STOP | GATHERED | {"forward all_reduce": 1},
    ),
    "megatron": ("megatron-core", "megatron_core.py", 4, MEGATRON),
}


@pytest.mark.parametrize("name", TRAINERS)
def test_a_trainer_has_its_steady_step_and_validates(name, library, tmp_path):
    package, command, world_size, step = TRAINERS[name]
    library(package)
    script, *args = command.split()
    target = {"script": SCRIPTS / script, "args": args, "world-size": world_size} | WITHOUT_DYNAMO
    checked = check_targets(tmp_path, {name: target})[name]
    assert_clean(checked)
    assert calls_in_step(checked) == step
    validated = validate_targets(tmp_path, {name: target})[name]
    assert verdict_of(validated) == "passed", validated.target["validation"]


def test_a_wrong_gradient_under_zero_fails_validation(library, tmp_path):
    library("deepspeed")
    wrong = CASES / "trainers" / "deepspeed_wrong_gradient.py"
    lines = wrong.read_text().splitlines(keepends=True)
    (tmp_path / "right.py").write_text("".join(line for line in lines if "_hook" not in line))
    scripts = {"wrong": wrong, "right": "right.py"}
    targets = {name: {"script": script, "world-size": 2} for name, script in scripts.items()}
    verdicts = {name: verdict_of(v) for name, v in validate_targets(tmp_path, targets).items()}
    assert verdicts == {"wrong": "failed", "right": "passed"}
