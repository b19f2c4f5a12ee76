"""torchtitan's own trainer, from a target alone, in the release that fits this torch."""

import json
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest

from support.backend import assert_passed, validate_targets
from support.library_assets import write_text
from support.program import check_targets, shardlens, write_targets
from support.traffic import WITHOUT_DYNAMO, assert_clean, traffic

RECIPES = Path(__file__).with_name("scripts") / "titan_recipes.py"
TP = "--parallelism.tensor_parallel_degree"
PP = "--parallelism.pipeline_parallel_degree 2"
CP = "--parallelism.context_parallel_degree 2"
EP = "--parallelism.expert_parallel_degree 2"


def before_0_3(model, flavor, *options):
    selected = f"--model.name {model} --model.flavor {flavor} --training.seq_len 256"
    if model.startswith("simple_fsdp"):
        selected += " --job.custom_config_module torchtitan.experiments.simple_fsdp.job_config"
        selected += " --compile.enable --compile.backend aot_eager"
    return " ".join([selected, "--model.hf_assets_path tests/assets/tokenizer", *options])


def in_0_3(module, config, *options):
    selected = f"--module {module} --config {module.replace('.', '_')}_{config}"
    return " ".join([selected, "--training.seq_len 256", *options])


RECOMPUTE = "--activation_checkpoint.mode"
LONG = "--training.seq_len 8192 --training.local_batch_size 1"
SHORT = "--training.seq_len 64 --training.local_batch_size 2"
LOCAL_DATA = "--hf_assets_path tests/assets/tokenizer --dataloader.dataset c4_test"
NO_GRAPHS = "--training.disable_cuda_graphs"
EAGER = "--compile.mode None --compile.no-enable"
DTENSOR = "--parallelism.spmd_backend partial_dtensor"
TYPED = "--debug.spmd_typechecking activation-checkpoint:none"


class Configuration(NamedTuple):
    """From 0.4 on, its name is that of a function in the recipes."""

    world_size: int
    in_backward: str  # A kind of collective that the backward pass must have.
    before_0_3: str
    in_0_3: str


CONFIGURATIONS = {
    "tp": Configuration(
        2,
        "reduce_scatter",
        before_0_3("llama3", "debugmodel", TP, "2"),
        in_0_3("llama3", "debugmodel", TP, "2"),
    ),
    "fsdp_tp": Configuration(
        8,
        "reduce_scatter",
        before_0_3("llama3", "debugmodel", TP, "4"),
        in_0_3("llama3", "debugmodel", TP, "4"),
    ),
    "flex_without_recomputation": Configuration(
        4,
        "reduce_scatter",
        before_0_3("llama3", "debugmodel_flex_attn", TP, "2", RECOMPUTE, "none"),
        in_0_3("llama3", "debugmodel", TP, "2", TYPED),
    ),
    "full_recomputation": Configuration(
        4,
        "reduce_scatter",
        before_0_3("simple_fsdp.llama3", "debugmodel_flex_attn", TP, "2", RECOMPUTE, "full"),
        in_0_3("llama3", "debugmodel", TP, "2", DTENSOR, "activation-checkpoint:full"),
    ),
    "simple_fsdp": Configuration(
        8,
        "reduce_scatter",
        before_0_3("simple_fsdp.llama3", "debugmodel", TP, "4", RECOMPUTE, "none", SHORT),
        in_0_3("graph_trainer.llama3", "debugmodel_sdpa_eager", TP, "4", SHORT),
    ),
    "eight_b": Configuration(
        8,
        "reduce_scatter",
        before_0_3("llama3", "8B", TP, "4", LONG),
        in_0_3("llama3", "8b", TP, "4", LONG, LOCAL_DATA),
    ),
    "experts": Configuration(
        2,
        "all_to_all",
        before_0_3("deepseek_v3", "debugmodel", EP),
        in_0_3("deepseek_v3", "debugmodel", EP, NO_GRAPHS),
    ),
    "simple_fsdp_experts": Configuration(
        2,
        "all_to_all",
        before_0_3("simple_fsdp.deepseek_v3", "debugmodel", EP),
        in_0_3("graph_trainer.deepseek_v3", "debugmodel", EP, NO_GRAPHS, EAGER),
    ),
    "pipeline": Configuration(
        2,
        "recv",
        before_0_3("llama3", "debugmodel", PP),
        in_0_3("llama3", "debugmodel", PP, NO_GRAPHS),
    ),
    "context": Configuration(
        2,
        "reduce_scatter",
        before_0_3("llama3", "debugmodel", CP),
        in_0_3("llama3", "debugmodel", CP, "--training.seq_len 512"),
    ),
}


@pytest.fixture
def target(library, tmp_path):
    """A function from a configuration's name to the keys of its target."""
    release = library("torchtitan")
    write_text(tmp_path)
    shutil.copy(RECIPES, tmp_path)

    def keys(name):
        chosen = CONFIGURATIONS[name]
        args = chosen.before_0_3 if release < (0, 3) else chosen.in_0_3
        args = f"--module {RECIPES.stem} --config {name}" if release >= (0, 4) else args
        return {"module": "torchtitan.train", "world-size": chosen.world_size, "args": args.split()}

    return keys


def output_of(folder, *arguments):
    done = shardlens(*arguments, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_llama_with_tensor_parallelism(target, tmp_path):
    checked = check_targets(tmp_path, {"titan": target("tp") | WITHOUT_DYNAMO})["titan"]
    assert_clean(checked)
    # Six layers of two blocks each, and the embedding.
    assert traffic(checked)["forward tp reduce_scatter"] == 13
    assert all("torchtitan" in row["file"] for row in checked.collectives)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CONFIGURATIONS if name != "tp"])
def test_a_configuration_has_collectives_hovers_and_a_graph(name, target, library, tmp_path):
    checked = check_targets(tmp_path, {"titan": target(name)})["titan"]
    assert_clean(checked)
    kind = CONFIGURATIONS[name].in_backward
    assert any(key.startswith("backward") and key.endswith(kind) for key in traffic(checked))

    graph = output_of(tmp_path, "graph", "--source", "recorded")
    assert graph.startswith("# joint graph") and re.search(r"#   backward on .*" + kind, graph)
    shardlens("report", "-o", "page.html", cwd=tmp_path)
    strings = re.findall(r'"text":("(?:[^"\\]|\\.)*")', (tmp_path / "page.html").read_text())
    # Early releases leave mixed precision to FSDP, which a bare pipeline does not have.
    dtype = "f32" if name == "pipeline" and library("torchtitan") < (0, 3) else "bf16"
    assert any(re.match(rf"(x|h)\w*: (DTensor\()?{dtype}\[", json.loads(text)) for text in strings)


@pytest.mark.slow
def test_each_rank_of_a_pipeline_has_the_graph_of_its_stages(target, tmp_path):
    write_targets(tmp_path, {"titan": target("pipeline")})
    first, last = (
        output_of(tmp_path, "graph", "--source", "recorded", "--rank", rank) for rank in (0, 1)
    )
    assert "region stage=0:" in first and "region stage=0:" not in last
    assert "region stage=1:" in last and "region stage=1:" not in first
    assert "tok_embeddings" in first and "tok_embeddings" not in last


@pytest.mark.slow
def test_simple_fsdp_exports_a_joint_graph_that_validates(target, library, tmp_path):
    keys = target("simple_fsdp") | {"timeout": 1500, "world-size": 4}
    traces_itself = library("torchtitan") >= (0, 4)
    if traces_itself:
        keys["args"][-1] = "simple_fsdp_for_validation"
    else:
        keys["args"][keys["args"].index(TP) + 1] = "2"
    validated = validate_targets(tmp_path, {"titan": keys}, "--source", "exported", timeout=1800)
    assert_passed(validated["titan"])
    details = "\n".join(validated["titan"].target["validation"]["details"])
    for graph in () if traces_itself else ("joint", "partitioned"):
        assert f"gradients of the {graph} graph, equal to those of eager PyTorch" in details
    backward = output_of(tmp_path, "graph", "--source", "exported", "--part", "backward")
    source = "that the script traces itself" if traces_itself else "by the min-cut partitioner"
    assert source in backward and "reduce_scatter" in backward
