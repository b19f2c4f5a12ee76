"""Models of transformers, from `from_pretrained` to a finished step."""

from pathlib import Path

import pytest

from support.library_assets import LARGE, TINY, write_model
from support.program import check_targets, shardlens, write_files
from support.traffic import WITHOUT_DYNAMO, assert_clean, traffic

SCRIPT = Path(__file__).with_name("scripts") / "hugging_face.py"
# What each way must show, besides running clean.
WAYS = {
    "by_hand": ("forward tp all_reduce", "backward dp reduce_scatter"),
    "own_plan": ("forward tp all_reduce", "backward tp all_reduce"),
    "own_experts": ("forward tp all_to_all", "backward tp all_to_all"),
    "accelerate": ("backward world all_reduce",),
    "accelerate_fsdp": ("forward world all_gather", "backward world reduce_scatter"),
    "trainer": ("backward world all_reduce",),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, library):
    library("accelerate")
    folder = tmp_path_factory.mktemp("models")
    for name, sizes, experts in (
        ("llama", TINY, 0),
        ("mixtral", TINY, 4),
        ("large_llama", LARGE, 0),
        ("large_mixtral", LARGE, 8),
    ):
        write_model(folder / name, sizes, experts)
    return folder


def check(project, models, runs, **keys):
    """The script fails if it holds 2 GiB. The large models have 3.6 and 13 GiB of weights."""
    targets = {
        f"{model}.{way}": {"script": SCRIPT, "args": [models / model, way]}
        | {"world-size": 4 if way == "by_hand" else 2, **keys}
        for model, way in runs
    }
    for name, checked in check_targets(project, targets).items():
        assert_clean(checked)
        assert traffic(checked).keys() >= set(WAYS[name.partition(".")[2]]), name
        graph = shardlens("graph", name, "--source", "recorded", cwd=project).stdout
        assert "ForCausalLM" in graph and "\nbackward" in graph, name
        assert "input input_ids: i64[2, 32]" in graph and "from_pretrained" not in graph, name


@pytest.mark.slow
def test_large_models_are_checked_without_reading_their_weights(models, tmp_path):
    runs = [("large_llama", "own_plan"), ("large_mixtral", "accelerate_fsdp")]
    check(tmp_path, models, runs, **WITHOUT_DYNAMO)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model", ["llama", "mixtral"])
def test_each_way_to_parallelize(model, way, models, library, tmp_path):
    if way == "own_experts" and (model == "llama" or library("transformers") < (5, 27)):
        pytest.skip("there are no experts, or no `ep_size`")
    check(tmp_path, models, [(model, way)])


def test_tokenizers_and_tables_are_saved_to_the_overlay_and_read_back(library, tmp_path):
    library("tokenizers")
    script = """
        import os, pathlib, pandas, pyarrow.parquet
        from tokenizers import Tokenizer, models
        os.mkdir("out")
        pathlib.Path("out/text").write_text("abab")
        tokenizer = Tokenizer(models.BPE())
        tokenizer.train(["out/text"])
        tokenizer.save("out/tokenizer.json")
        parts = tokenizer.model.save("out")
        assert parts == ["out/vocab.json", "out/merges.txt"]
        from_parts = Tokenizer(models.BPE.from_file(*parts))
        for again in Tokenizer.from_file("out/tokenizer.json"), from_parts:
            assert again.get_vocab() == tokenizer.get_vocab() != {}
        pandas.DataFrame({"loss": [2.5]}).to_parquet("losses")
        assert pandas.read_parquet("losses").loss[0] == 2.5
        assert pyarrow.parquet.ParquetFile("losses").metadata.num_rows == 1
    """
    write_files(tmp_path, {"save.py": script, "losses": "kept"})
    assert_clean(
        check_targets(tmp_path, {"save.py": {"world-size": 1} | WITHOUT_DYNAMO})["save.py"]
    )
    assert (tmp_path / "losses").read_text() == "kept" and not (tmp_path / "out").exists()
