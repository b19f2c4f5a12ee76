"""torchtitan's own trainer, from a target alone, in the release that fits this torch."""

import pytest

from support.library_assets import write_text
from support.program import check_targets
from support.traffic import WITHOUT_DYNAMO, assert_clean, traffic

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


def from_0_3(module, config, *options):
    selected = f"--module {module} --config {module.replace('.', '_')}_{config}"
    return " ".join([selected, "--training.seq_len 256", *options])


RECOMPUTE = "--activation_checkpoint.mode"
EIGHT_B = "--training.seq_len 8192 --training.local_batch_size 1"
LOCAL_DATA = "--hf_assets_path tests/assets/tokenizer --dataloader.dataset c4_test"
NO_GRAPHS = "--training.disable_cuda_graphs"
EAGER = "--compile.mode None --compile.no-enable"
DTENSOR = "--parallelism.spmd_backend partial_dtensor"
TYPED = "--debug.spmd_typechecking activation-checkpoint:none"

# The world size, a kind of collective that the backward pass must have, and the arguments for the
# older and for the newer releases.
CONFIGURATIONS = {
    "fsdp_tp": (
        8,
        "reduce_scatter",
        before_0_3("llama3", "debugmodel", TP, "4"),
        from_0_3("llama3", "debugmodel", TP, "4"),
    ),
    "flex_without_recomputation": (
        4,
        "reduce_scatter",
        before_0_3("llama3", "debugmodel_flex_attn", TP, "2", RECOMPUTE, "none"),
        from_0_3("llama3", "debugmodel", TP, "2", TYPED),
    ),
    "full_recomputation": (
        4,
        "reduce_scatter",
        before_0_3("simple_fsdp.llama3", "debugmodel_flex_attn", TP, "2", RECOMPUTE, "full"),
        from_0_3("llama3", "debugmodel", TP, "2", DTENSOR, "activation-checkpoint:full"),
    ),
    "simple_fsdp": (
        8,
        "reduce_scatter",
        before_0_3("simple_fsdp.llama3", "debugmodel", TP, "4", RECOMPUTE, "none"),
        from_0_3("graph_trainer.llama3", "debugmodel_sdpa_eager", TP, "4"),
    ),
    "8b": (
        8,
        "reduce_scatter",
        before_0_3("llama3", "8B", TP, "4", EIGHT_B),
        from_0_3("llama3", "8b", TP, "4", EIGHT_B, LOCAL_DATA),
    ),
    "experts": (
        2,
        "all_to_all",
        before_0_3("deepseek_v3", "debugmodel", EP),
        from_0_3("deepseek_v3", "debugmodel", EP, NO_GRAPHS),
    ),
    "simple_fsdp_experts": (
        2,
        "all_to_all",
        before_0_3("simple_fsdp.deepseek_v3", "debugmodel", EP),
        from_0_3("graph_trainer.deepseek_v3", "debugmodel", EP, NO_GRAPHS, EAGER),
    ),
    "pipeline": (
        2,
        "recv",
        before_0_3("llama3", "debugmodel", PP),
        from_0_3("llama3", "debugmodel", PP, NO_GRAPHS),
    ),
    "context": (
        2,
        "reduce_scatter",
        before_0_3("llama3", "debugmodel", CP),
        from_0_3("llama3", "debugmodel", CP, "--training.seq_len 512"),
    ),
}


@pytest.fixture
def check(library, tmp_path):
    is_newer = library("torchtitan") >= (0, 3)
    write_text(tmp_path)

    def run(world_size, kind, older, newer, **keys):
        args = (newer if is_newer else older).split()
        target = {"module": "torchtitan.train", "world-size": world_size, "args": args, **keys}
        checked = check_targets(tmp_path, {"titan": target})["titan"]
        assert_clean(checked)
        assert any(key.startswith("backward") and key.endswith(kind) for key in traffic(checked))
        return checked

    return run


def test_llama_with_tensor_parallelism(check):
    older, newer = (
        before_0_3("llama3", "debugmodel", TP, "2"),
        from_0_3("llama3", "debugmodel", TP, "2"),
    )
    checked = check(2, "reduce_scatter", older, newer, **WITHOUT_DYNAMO)
    # Six layers of two blocks each, and the embedding.
    assert traffic(checked)["forward world reduce_scatter"] == 13
    assert all("torchtitan" in row["file"] for row in checked.collectives)


@pytest.mark.slow
@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_a_configuration(name, check):
    # torch's `trunc_normal_` really does gather a mask of each parameter's size.
    check(*CONFIGURATIONS[name], rules={"implicit-collective": "note"})
