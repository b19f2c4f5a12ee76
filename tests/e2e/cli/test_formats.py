"""Every format on a real run, read back by a parser of its own. Only the first call runs torch."""

import json
import os
import pty
import re
import subprocess
from urllib.parse import unquote
from xml.etree import ElementTree

import jsonschema
import pytest
from markdown_it import MarkdownIt

from e2e.cli.hostile import FILE, MESSAGE, NAME, write_hostile_project
from support.program import PROGRAM, REPOSITORY, environment, shardlens

SARIF_SCHEMA = (
    REPOSITORY / "build/downloads/@microsoft/jest-sarif/package/lib/schemas/sarif-2.1.0-rtm.5.json"
)
CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    repository = tmp_path_factory.mktemp("repository")
    (repository / ".git").mkdir()
    write_hostile_project(repository / "project")
    return repository / "project"


def output_of(project, form, **env):
    result = shardlens("check", "--format", form, cwd=project, env=env)
    assert result.returncode == 1, result.stderr
    assert not CONTROL.search(result.stdout + result.stderr)
    return result.stdout


def test_json_keeps_the_text_as_it_is(project):
    output = json.loads(output_of(project, "json"))
    assert (output["version"], output["complete"]) == (1, True)
    error = output["diagnostics"][0]
    assert (error["rule"], error["file"], error["targets"]) == ("runtime-error", FILE, [NAME])
    assert MESSAGE in error["message"]
    line = (project / FILE).read_text(encoding="utf-8").split("\n")[error["line"] - 1]
    assert line[error["column"] - 1 : error["end_column"] - 1].startswith("raise ValueError(")
    assert [row["kind"] for row in output["collectives"] if row["phase"] != "setup"] == [
        "all_gather"
    ]


@pytest.mark.parametrize("form", ["full", "concise"])
def test_no_line_of_text_reads_as_a_workflow_command(project, form):
    text = output_of(project, form)
    assert "error[runtime-error]" in text
    assert r"\x1b[2J" in text
    assert not [line for line in text.splitlines() if line.lstrip().startswith("::error")]


@pytest.mark.parametrize(("env", "coloured"), [({}, True), ({"NO_COLOR": "1"}, False)])
def test_a_terminal_gets_colour_unless_asked_not_to(project, env, coloured):
    reader, terminal = pty.openpty()
    with subprocess.Popen(
        [PROGRAM, "check", "--format", "concise"],
        cwd=project,
        env=environment(TERM="xterm", **env),
        stdout=terminal,
    ):
        os.close(terminal)
        with open(reader, "rb") as screen:
            first_line = screen.readline()
            assert (b"\x1b[1;31merror" in first_line) == coloured
            assert b"\x1b[2J" not in first_line
            while b"1 error" not in screen.readline():
                pass


def test_sarif_meets_its_schema_and_counts_paths_from_the_repository(project):
    log = json.loads(output_of(project, "sarif"))
    jsonschema.validate(log, json.loads(SARIF_SCHEMA.read_text(encoding="utf-8")))
    run = log["runs"][0]
    result = run["results"][0]
    assert run["tool"]["driver"]["rules"][result["ruleIndex"]]["id"] == "runtime-error"
    uri = result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"]
    assert re.fullmatch(r"[\w./%~-]+", uri, re.ASCII)
    assert unquote(uri) == f"project/{FILE}"


def test_sarif_of_a_failure_meets_the_schema_too(tmp_path):
    log = json.loads(shardlens("check", "none.py", "--format", "sarif", cwd=tmp_path).stdout)
    jsonschema.validate(log, json.loads(SARIF_SCHEMA.read_text(encoding="utf-8")))
    assert not log["runs"][0]["invocations"][0]["executionSuccessful"]


def test_annotations_and_job_summary(project, tmp_path):
    summary = tmp_path / "summary.md"
    summary.write_text("An earlier step.\n\n")
    lines = output_of(project, "github", GITHUB_STEP_SUMMARY=str(summary)).splitlines()
    commands = [re.fullmatch(r"::(error|warning|notice) ([^:]*)::(.*)", line) for line in lines]
    assert all(commands)
    assert [command[1] for command in commands].count("error") == 1
    properties = dict(pair.split("=", 1) for pair in commands[0][2].split(","))
    assert unquote(properties["file"]) == f"project/{FILE}"
    assert "%0A 100% ::error::" in unquote(commands[0][3])

    html = MarkdownIt("commonmark").enable("table").render(summary.read_text(encoding="utf-8"))
    page = ElementTree.fromstring(f"<body>{html}</body>")
    layout = {"body", "p", "h2", "h3", "ul", "li", "table", "thead", "tbody", "tr", "th", "td"}
    assert {element.tag for element in page.iter()} <= layout | {"code"}
    assert page[0].text == "An earlier step."
    cells = ["".join(cell.itertext()) for cell in page.find("table/tbody/tr")]
    assert MESSAGE.replace("\x1b", r"\x1b") in cells[3]
    assert cells[4] == NAME


def test_junit(project):
    suite = ElementTree.fromstring(output_of(project, "junit")).find("testsuite")
    assert (suite.get("name"), suite.get("failures"), suite.get("errors")) == (NAME, "1", "0")
    case = suite.find("testcase")
    assert case.get("file") == FILE
    assert MESSAGE.replace("\x1b", r"\x1b") in case.find("failure").get("message")


def test_fail_on_never(project):
    assert shardlens("check", "--fail-on", "never", cwd=project).returncode == 0
