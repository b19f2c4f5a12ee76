"""The parts of the benchmark that run transformers and torchtitan, each with a model of 8B."""

import os
import shutil
from pathlib import Path
from typing import NamedTuple

from support.library_assets import write_text
from support.program import INSTALLED, write_targets

TITAN = INSTALLED / "torch-2.14"
TITAN_ARGUMENTS = """--module llama3 --config llama3_8b --parallelism.tensor_parallel_degree 4
    --training.seq_len 8192 --training.local_batch_size 1
    --hf_assets_path tests/assets/tokenizer --dataloader.dataset c4_test"""


class Project(NamedTuple):
    file: Path
    edited: str
    """An expression in a `forward`, which each edit multiplies."""
    hovered: str
    in_set_up: str
    """A statement of the set-up, before which each edit puts another."""


def set_up_transformers(folder):
    target = {"world-size": 64, "env": _search_path()}
    write_targets(folder, {"transformers_llama.py": target})
    file = folder / "transformers_llama.py"
    return Project(file, "self.up_proj(x)", "hidden = F.silu", "layer.mlp = ")


def set_up_torchtitan(folder):
    """A copy of the package is the user's code."""
    shutil.copytree(TITAN / "torchtitan", folder / "torchtitan")
    write_text(folder)
    target = {"module": "torchtitan.train", "world-size": 8, "args": TITAN_ARGUMENTS.split()}
    write_targets(folder, {"titan": target | {"env": _search_path()}})
    file = folder / "torchtitan" / "models" / "common" / "feed_forward.py"
    return Project(file, "self.w3(x)", "x)) * self.w3", "self.w1 = ")


PROJECTS = {"transformers": set_up_transformers, "torchtitan": set_up_torchtitan}


def _search_path():
    return {"PYTHONPATH": os.pathsep.join(map(str, (TITAN, INSTALLED / "common")))}
