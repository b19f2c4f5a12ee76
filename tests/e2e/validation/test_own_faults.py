"""An exception inside shardlens never ends as `partial` or `passed`."""

import pytest

from support.backend import validate_targets, verdict_of
from support.program import write_files
from support.variants import PRELUDE

STEP = """
from shardlens.jobs.validate.recording import observer, top_level
from shardlens.jobs.validate.references import eager, modules
from shardlens.record import contexts

def step():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    parallelize_module(model, mesh, {"0": COLUMNS, "1": ROWS})
    model(torch.randn(4, 8)).sum().backward()
"""
FAULTS = {
    "caught_by_the_script": """
settings, top_level._settings = top_level._settings, None
try:
    step()
except Exception:
    top_level._settings = settings
    step()
""",
    "while_unsharding": "step()\nmodules._blank = None",
    "in_the_observer_of_a_reference": "step()\nobserver._none_positions = None",
    "in_the_recorder_of_a_reference": "step()\ncontexts.Contexts.claim_nodes = None",
    "on_one_rank": "if size == 1:\n    contexts.Contexts.claim_nodes = None\nstep()",
    "in_an_exported_graph": "eager._tangent_for = None\nstep()",
}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own_faults")
    scripts = FAULTS | {"none": "step()"}
    write_files(folder, {f"{name}.py": PRELUDE + STEP + text for name, text in scripts.items()})
    targets = {name: {"script": f"{name}.py"} for name in scripts}
    return validate_targets(folder, targets, "--world-size=2", "--source=exported")


def test_without_a_fault_the_script_passes(found):
    assert verdict_of(found["none"]) == "passed"


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_of_shardlens_is_named_and_gives_no_verdict(name, found):
    assert verdict_of(found[name]) == "not_validated" and not found[name].complete
    summary = found[name].target["validation"]["summary"]
    assert "shardlens failed while it validated: TypeError" in summary
