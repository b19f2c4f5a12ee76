"""What `pip install` gives, used outside the checkout on a torch in another environment.

Both installs compile the program; after `./dev setup`, ccache answers for them.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from support.program import CASES, PROGRAM, REPOSITORY, write_targets

# Taken before the tests get a private home, so that pip and ccache find their own.
OUTER_ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("VIRTUAL_ENV", "PYTHONPATH")}
GIT = ("git", "-c", "user.name=test", "-c", "user.email=test@example.org")


def run(*command, cwd, status=0, **env):
    result = subprocess.run(
        command, cwd=cwd, env={**OUTER_ENVIRONMENT, **env}, capture_output=True, text=True
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result.stdout + result.stderr


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A repository of the working tree as it is, committed or not."""
    folder = tmp_path_factory.mktemp("clone")
    listed = run("git", "ls-files", "-z", "-co", "--exclude-standard", cwd=REPOSITORY)
    for name in listed.split("\0"):
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    for command in (["init"], ["add", "--all"], ["commit", "--message", "Test"]):
        run(*GIT, *command, cwd=folder)
    return folder


def install(requirement, folder):
    run(sys.executable, "-m", "venv", "--without-pip", "environment", cwd=folder)
    python = folder / "environment" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", requirement, cwd=folder)
    return python.with_name("shardlens")


def assert_checks_a_script(program, folder):
    shutil.copy(CASES / "rotary_table.py", folder)
    call = ("check", "rotary_table.py", "--world-size", "2", "--format", "json")
    output = run(
        *(program, *call, "--python", sys.executable),
        cwd=folder,
        status=1,
        XDG_CACHE_HOME=str(folder / "cache"),
    )
    found = json.JSONDecoder().raw_decode(output)[0]["diagnostics"][0]
    assert (found["rule"], found["line"]) == ("mixed-tensor", 16)


def test_the_wheel_holds_one_program_that_needs_only_libc(clone, tmp_path):
    run(sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, cwd=clone)
    (wheel,) = tmp_path.glob("shardlens-*-py3-none-*.whl")
    names = [name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name]
    assert [name.split("/", 1)[1] for name in names] == ["scripts/shardlens"]

    program = install(wheel, tmp_path)
    assert wheel.name.split("-")[1] in run(program, "--version", cwd=tmp_path).split()
    libraries = run("ldd", program, cwd=tmp_path)
    assert not [name for name in ("stdc++", "fmt", "toml", "python", "torch") if name in libraries]
    assert_checks_a_script(program, tmp_path)


@pytest.mark.slow
def test_the_release_is_built_for_glibc_2_28(tmp_path):
    run(REPOSITORY / "dev", "package", tmp_path, cwd=REPOSITORY)
    (wheel,) = tmp_path.glob("shardlens-*-py3-none-*manylinux_2_28_*.whl")
    (extension,) = tmp_path.glob("*.vsix")
    server = zipfile.ZipFile(extension).extract("extension/bin/shardlens", tmp_path)
    program = install(wheel, tmp_path)
    for binary in (program, server):
        needs = run("readelf", "--dynamic", "--version-info", binary, cwd=tmp_path)
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", needs))) <= 28
        assert "PATH" not in needs
    assert_checks_a_script(program, tmp_path)


def test_a_git_url_installs(clone, tmp_path):
    assert_checks_a_script(install(f"git+{clone.as_uri()}", tmp_path), tmp_path)


def test_a_missing_library_is_named_with_its_package(clone, tmp_path):
    hidden = "-DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON"
    output = run("cmake", "-S", clone, "-B", tmp_path, hidden, cwd=tmp_path, status=1)
    assert "apt-get install libcli11-dev\n" in output


def test_the_pre_commit_hook_stops_a_fault(clone, tmp_path):
    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(CASES / "rotary_table.py", project)
    write_targets(project, {"rotary_table.py": {"world-size": 2}})
    run("git", "init", cwd=project)
    run("git", "add", "--all", cwd=project)
    output = run(
        *(sys.executable, "-m", "pre_commit", "try-repo", clone),
        cwd=project,
        status=1,
        PATH=f"{PROGRAM.parent}:{os.environ['PATH']}",
        VIRTUAL_ENV=sys.prefix,
        XDG_CACHE_HOME=str(tmp_path / "cache"),
    )
    assert "rotary_table.py:16:" in output
