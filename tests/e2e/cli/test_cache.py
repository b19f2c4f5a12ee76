"""An answer from the cache is the one that a new run would give."""

import json
import subprocess
import sys
import sysconfig

import pytest

from support.program import check_targets, write_files, write_targets
from support.session import Session, wait_until

# Each script raises once the test has changed what it reads.
SCRIPTS = {
    "by_location": "import runpy; assert runpy.run_path('data/settings.py')['fine']",
    "listing": "import pkgutil; assert len(list(pkgutil.iter_modules(['plugins']))) == 1",
    "walk": "import os; assert next(os.walk('shards'))[2] == ['a']",
    "link": "import pathlib; assert pathlib.Path('latest').resolve().name == 'first'",
    "linked_package": "import current; assert current.fine",
    "native": "import ctypes; assert ctypes.CDLL(None).access(b'data/stop', 0)",
    "variable": "import os; assert 'TERMINATE_ON_NAN' not in os.environ",
    "terminal": "import os; assert os.getenv('TERM') != 'dumb'",
    "all_variables": "import os; assert not [n for n in os.environ if n.startswith('GIT_BAD')]",
    "native_variable": "import ctypes; assert not ctypes.CDLL(None).getenv(b'TERMINATE_ON_NAN')",
    "shadow/run": "import json; json.dumps(1)",
}
# A run that is made anew prints another time.
PRINTS_THE_TIME = "import time, torch; torch.ones(1) + 1; raise RuntimeError(time.time())"
COMPUTES = "\nimport torch; torch.ones(1, requires_grad=True).sum().backward()"
QUICK = {"world-size": 1, "rules": {"graph-break": "off", "recompile": "off"}}


def test_each_kind_of_input_is_noticed_and_others_cost_no_run(tmp_path):
    scripts = {f"{name}.py": text + COMPUTES for name, text in SCRIPTS.items()}
    scripts["clock.py"] = PRINTS_THE_TIME
    data = {"data/settings.py": "fine = True", "plugins/a.py": "", "shards/a": ""}
    data |= {"first/__init__.py": "fine = True", "second/__init__.py": "fine = False"}
    write_files(tmp_path, scripts | data)
    for link in ("latest", "current"):
        (tmp_path / link).symlink_to("first")
    targets = dict.fromkeys(scripts, QUICK)
    before = check_targets(tmp_path, targets, env={"TERM": "xterm"})
    assert [name for name, checked in before.items() if checked.problems] == ["clock.py"]

    changes = {"data/settings.py": "fine = False", "plugins/b.py": "", "data/stop": ""}
    (tmp_path / "shards/a").unlink()
    write_files(tmp_path, changes | {"shadow/json.py": "", "shards/a/b": ""})
    for link in ("latest", "current"):
        (tmp_path / link).unlink()
        (tmp_path / link).symlink_to("second")
    variables = {"TERMINATE_ON_NAN": "1", "TERM": "dumb", "GIT_BAD": "1", "PATH": "/usr/bin:/bin"}
    after = check_targets(tmp_path, targets, env=variables)
    assert [name for name, checked in after.items() if not checked.problems] == []
    assert after["clock.py"].problems == before["clock.py"].problems


@pytest.fixture
def packages(tmp_path):
    """The folder of packages of an environment `env` that has this interpreter's torch."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (folder,) = tmp_path.glob("env/lib/*/site-packages")
    (folder / "outer.pth").write_text(sysconfig.get_path("purelib"))
    write_files(tmp_path, {"project/train.py": "import library; assert library.fine" + COMPUTES})
    write_targets(tmp_path / "project", {"train.py": QUICK})
    return folder


def test_an_editable_install_of_another_checkout_is_noticed(tmp_path, packages):
    write_files(tmp_path, {"a/library.py": "fine = True", "b/library.py": "fine = False"})
    found = []
    for checkout in "ab":
        (packages / "__editable__.library-1.0.pth").write_text(str(tmp_path / checkout))
        checked = check_targets(tmp_path / "project", {"train.py": QUICK}, "--python=../env")
        found.append(len(checked["train.py"].problems))
    assert found == [0, 1]


def test_the_editor_notices_a_new_package(tmp_path, packages):
    configuration = tmp_path / "project" / "shardlens.toml"
    python = json.dumps(str(tmp_path / "env"))
    configuration.write_text(f"python = {python}\n{configuration.read_text()}")
    with Session(tmp_path / "project" / "train.py") as session:
        wait_until(lambda: any("library" in message for message in session.errors()))
        (packages / "library.py").write_text("fine = True")
        wait_until(lambda: not session.errors())
        session.wait_until_current()
