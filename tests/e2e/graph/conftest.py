import json
import shutil
from pathlib import Path

import pytest

from support.program import WORKLOADS, shardlens, write_targets

SCRIPTS = Path(__file__).with_name("scripts")


class Project:
    """A target for each script. Once one is captured, its other views come from the cache."""

    def __init__(self, folder):
        self.folder = folder
        shutil.copytree(SCRIPTS, folder, dirs_exist_ok=True)
        shutil.copy(WORKLOADS / "decoder.py", folder)
        sizes = {"product": 8, "mlps": 8, "decoder": 8}
        targets = {
            script.stem: {"script": script.name, "world-size": sizes.get(script.stem, 2)}
            for script in sorted(folder.glob("*.py"))
        }
        targets["no-fsdp"] = targets["decoder"] | {"args": ["--no-fsdp"]}
        write_targets(folder, targets)

    def run(self, command):
        return shardlens(*command.split(), cwd=self.folder)

    def text(self, arguments):
        process = self.run(f"graph {arguments}")
        assert process.returncode == 0, process.stderr
        return process.stdout

    def graphs(self, arguments):
        """The JSON of each target, by name."""
        documents = self.text(f"{arguments} --format json").split("\n}\n")[:-1]
        return {graph["target"]: graph for graph in (json.loads(f"{d}}}") for d in documents)}

    def graph(self, arguments):
        (graph,) = self.graphs(arguments).values()
        return graph


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return Project(tmp_path_factory.mktemp("graphs"))


@pytest.fixture(scope="session")
def joint(project):
    """The default graph of every target, from one import of torch."""
    return project.graphs("")
