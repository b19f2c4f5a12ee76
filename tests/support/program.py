"""Runs the built `shardlens` as a user does, on the torch of the interpreter that runs pytest."""

import json
import os
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CASES = REPOSITORY / "tests" / "cases"
WORKLOADS = REPOSITORY / "tests" / "workloads"
INSTALLED = REPOSITORY / "build" / "tools" / "libraries"
PROGRAM = Path(os.environ.get("SHARDLENS", REPOSITORY / ".venv" / "bin" / "shardlens")).absolute()


def environment(**changes):
    """The environment in which pytest's own interpreter is the active one."""
    # The name of the running test would keep each test from the cache of the others.
    return {**os.environ, "VIRTUAL_ENV": sys.prefix, "PYTEST_CURRENT_TEST": "", **changes}


def shardlens(*arguments, cwd, env=None, timeout=900):
    """Returns the finished process, with `stdout` and `stderr` as text."""
    return subprocess.run(
        [PROGRAM, *map(str, arguments)],
        cwd=cwd,
        env=environment(**(env or {})),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        timeout=timeout,
    )


def write_files(folder, files):
    """Writes {relative path: text}. Text is dedented and loses its leading blank lines."""
    for name, text in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")


def write_targets(folder, targets):
    """Writes a shardlens.toml from {name: {key: value}}; `script` defaults to the name."""
    lines = []
    for name, keys in targets.items():
        entry = {} if "module" in keys else {"script": name}
        lines.append("[[target]]")
        lines += [f"{k} = {_toml(v)}" for k, v in {"name": name, **entry, **keys}.items()]
    (folder / "shardlens.toml").write_text("\n".join(lines) + "\n", encoding="utf-8")


def commit_all(folder, subject):
    """Makes the folder a Git checkout if it is none, whatever the developer's own settings are."""
    own = {k: v for k, v in os.environ.items() if not k.startswith("GIT_")}
    own |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    author = ["-c", "user.name=Test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], [*author, "commit", "-q", "-m", subject]):
        subprocess.run(["git", *words], cwd=folder, env=own, check=True, capture_output=True)


@dataclass
class Checked:
    """One target's share of `--format json`."""

    target: dict
    diagnostics: list
    collectives: list

    @property
    def complete(self):
        return self.target["complete"]

    @property
    def problems(self):
        """The errors and warnings."""
        return [found for found in self.diagnostics if found["severity"] != "note"]

    def lines_of(self, rule):
        return sorted({found["line"] for found in self.diagnostics if found["rule"] == rule})


def check_targets(folder, targets, *arguments, command="check", **options):
    """Checks many scripts in one call, so that torch is imported once. Returns {name: Checked}.

    check_targets(tmp_path, {"a.py": {"world-size": 2}, "big": {"script": "a.py", "world-size": 8}})
    """
    write_targets(folder, targets)
    process = shardlens(command, "--format", "json", *arguments, cwd=folder, **options)
    assert process.stdout, process.stderr
    output = json.loads(process.stdout)
    assert output["targets"], process.stderr
    return {
        target["name"]: Checked(
            target,
            [found for found in output["diagnostics"] if target["name"] in found["targets"]],
            [row for row in output["collectives"] if row["target"] == target["name"]],
        )
        for target in output["targets"]
    }


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(k)} = {_toml(v)}" for k, v in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False, default=str)
