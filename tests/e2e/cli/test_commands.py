"""Options, the commands that need no capture, and how bad command lines are refused."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest

from support.program import PROGRAM, WORKLOADS, environment, shardlens, write_files

COMMANDS = "check compare graph validate report init doctor explain serve completion".split()  # noqa: SIM905


@pytest.mark.parametrize("command", COMMANDS)
def test_help_has_examples_that_use_its_own_options(command, tmp_path):
    assert command in shardlens("--help", cwd=tmp_path).stdout
    result = shardlens(command, "--help", cwd=tmp_path)
    assert result.returncode == 0
    options, examples = result.stdout.split("Examples:\n")
    assert f"shardlens {command}" in examples
    for example in examples.strip().splitlines():
        own = example.split(f"shardlens {command}")[1].split(" -- ")[0].split("|")[0]
        assert all(word in options for word in own.split() if word.startswith("-"))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("", "Usage"),
        ("chek", "did you mean `check`"),
        ("train.py", "did you mean `shardlens check train.py`"),
        ("check train.py --world_size=2", "did you mean `--world-size`"),
        ("check --nproc-per-node 2 train.py", "did you mean `--world-size`"),
        ("check train.py --steps 0", "--steps must be from 1"),
        ("check train.py --baseline no/b.json --update-baseline", "/no does not exist"),
        ("check Train.py", "did you mean `train.py`"),
        ("check run.sh", "not a Python script"),
        ("check --format yaml", "yaml"),
        ("check train.py --size 8b", "after `--`"),
        ("check train.py --world-size 0", "world size"),
        ("check train.py --world-size many", "many"),
        ("check train.py --update-baseline", "--baseline"),
        ("check train.py --baseline none.json", "none.json does not exist"),
        ("check train.py --python nowhere/python", "nowhere/python"),
        ("check train.py --ignore graph-brake", "did you mean `graph-break`"),
        ("check train.py --strict", "--validate"),
        ("check -m train.py", "is a path, not a module"),
        ("check -m train train.py", "leave out one of them"),
        ("check missing.py", "missing.py"),
        ("check", "shardlens init"),
        ("report train.py", "--output"),
        ("report train.py -o train.py", "overwrite"),
        ("report train.py -o no/folder.html", "does not exist"),
        ("explain wrong-gradeint", "did you mean `wrong-gradient`"),
        ("init -- a", "runs no script"),
    ],
)
def test_a_bad_call_names_its_cause(arguments, cause, tmp_path):
    write_files(tmp_path, {"train.py": "pass\n", "run.sh": "torchrun train.py\n"})
    result = shardlens(*arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
    assert (tmp_path / "train.py").read_text() == "pass\n"


def test_a_module_runs_with_its_output_shown_and_without_an_ignored_stage(tmp_path):
    source = "import sys, torch\nprint(torch.ones(2).sum().item(), *sys.argv[1:], '\\x1b[2J')\n"
    write_files(tmp_path, {"pkg/__init__.py": "", "pkg/train.py": source})
    arguments = "check -m pkg.train --world-size 1 --ignore graph-break --ignore recompile"
    result = shardlens(*arguments.split(), "--show-output", "--", "lr", cwd=tmp_path)
    assert result.returncode == 0 and "target pkg.train: 1 rank" in result.stdout
    assert "pkg.train printed:\n2.0 lr \\x1b[2J\n" in result.stderr
    assert "graph breaks" not in result.stderr


def test_a_wrong_key_is_shown_at_its_line_and_reaches_programs_too(tmp_path):
    text = '\ufeff[[target]]\r\nname = "a"\r\nscript = "a.py"\r\nwrold-size = 2\r\n'
    (tmp_path / "shardlens.toml").write_bytes(text.encode())
    result = shardlens("check", "--format", "json", cwd=tmp_path)
    assert result.returncode == 2
    assert "4 | wrold-size = 2\n" in result.stderr
    assert "`world-size`" in result.stderr
    output = json.loads(result.stdout)
    assert not output["complete"]
    assert (output["failures"][0]["file"], output["failures"][0]["line"]) == ("shardlens.toml", 4)


def test_output_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full:
        result = subprocess.run([PROGRAM, "explain"], stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 2
    assert b"No space left" in result.stderr


def test_explain_knows_every_rule_that_it_lists(tmp_path):
    rules = [line.split()[0] for line in shardlens("explain", cwd=tmp_path).stdout.splitlines()]
    assert "communication-regression" in rules
    for rule in rules:
        assert rule in shardlens("explain", rule, cwd=tmp_path).stdout


def test_init_writes_targets_once(tmp_path):
    assert shardlens("init", cwd=tmp_path).returncode == 2
    assert not list(tmp_path.iterdir())

    shutil.copy(WORKLOADS / "decoder.py", tmp_path)
    write_files(tmp_path, {"plot.py": "print('no training here')\n"})
    assert shardlens("init", cwd=tmp_path).returncode == 0
    written = (tmp_path / "shardlens.toml").read_text()
    assert 'script = "decoder.py"' in written
    assert "plot" not in written

    shutil.copy(WORKLOADS / "decoder.py", tmp_path / "second.py")
    assert "second.py" in shardlens("init", cwd=tmp_path).stdout
    assert (tmp_path / "shardlens.toml").read_text() == written


def test_doctor_tells_a_working_interpreter_from_one_without_torch(tmp_path):
    healthy = shardlens("doctor", cwd=tmp_path)
    assert healthy.returncode == 0, healthy.stdout
    assert f"on Python {sys.version.split()[0]}" in healthy.stdout
    assert re.search(r"ok +patches +all \d{3} targets are in this torch", healthy.stdout)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    broken = shardlens("doctor", "--python", "bare", cwd=tmp_path)
    assert broken.returncode == 2
    assert "fault torch" in broken.stdout
    assert "help:" in broken.stdout


def complete_in_bash(line):
    words = " ".join(map(shlex.quote, line.split(" ")))
    return (
        f"source <(shardlens completion bash); COMP_WORDS=({words});"
        f' COMP_CWORD={line.count(" ")}; _shardlens; printf "%s\\n" "${{COMPREPLY[@]}}"'
    )


def complete_in_fish(line):
    return f"shardlens completion fish | source; complete --do-complete {shlex.quote(line)}"


def complete_in_zsh(line):
    # zsh completes only in its line editor, which needs a terminal.
    return f"""
        zmodload zsh/zpty
        zpty shell zsh -f -i
        zpty -w shell 'autoload -U compinit; compinit -D -u; source <(shardlens completion zsh)'
        zpty -w shell 'show() {{ print -l "" ${{(z)BUFFER}}; exit }}; zle -N show; bindkey ^X show'
        zpty -n -w shell {shlex.quote(line)}$'\\t\\x18'
        zpty -r shell
    """


@pytest.mark.parametrize(
    ("shell", "script"),
    [("bash", complete_in_bash), ("fish", complete_in_fish), ("zsh", complete_in_zsh)],
)
@pytest.mark.parametrize(
    ("line", "word"),
    [
        ("shardlens val", "validate"),
        ("shardlens check --upd", "--update-baseline"),
        ("shardlens check --format sa", "sarif"),
        ("shardlens explain lost", "lost-write"),
    ],
)
def test_shells_complete(shell, script, line, word, tmp_path):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    result = subprocess.run(
        [shell, "-c", script(line)],
        cwd=tmp_path,
        env=environment(PATH=f"{PROGRAM.parent}:{environment()['PATH']}", TERM="xterm"),
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert word in result.stdout.split(), result.stderr
