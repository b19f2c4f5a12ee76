"""docs/tutorial.md: each command prints the lines that the page shows, in their order."""

import re
import shlex
import shutil

from support.backend import share_backend
from support.program import REPOSITORY, shardlens

DOCS = REPOSITORY / "docs"


def test_the_tutorial_can_be_followed(tmp_path):
    script = shutil.copy(DOCS / "examples" / "tutorial.py", tmp_path / "train.py")
    share_backend()
    blocks = re.findall(r"```(console|diff)\n(.*?)\n```", (DOCS / "tutorial.md").read_text(), re.S)
    assert len(blocks) > 5
    for kind, text in blocks:
        first, *rest = text.split("\n")
        if kind == "diff":
            script.write_text(script.read_text().replace(first[1:], rest[0][1:]))
            continue
        process = shardlens(*shlex.split(first)[2:], cwd=tmp_path)
        printed = iter(process.stdout.splitlines())
        for line in rest:
            assert any(line in each for each in printed), (line, process.stdout, process.stderr)
