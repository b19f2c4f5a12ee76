"""The packaged extension in real VS Code, against the real server and torch."""

import re
import tomllib

import pytest
from playwright.sync_api import expect

from editors.tools import SCRIPT, new_project, place_of, showing
from editors.vscode import open_vscode


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    """Starts as a new user does: in Restricted Mode, on a script with no configuration."""
    project = new_project(tmp_path_factory.mktemp("vscode") / "my project")
    with open_vscode(tmp_path_factory.mktemp("code-server"), project) as editor:
        trust_and_capture(editor)
        yield editor


def trust_and_capture(editor):
    editor.open("train.py")
    expect(editor.status).to_contain_text("shardlens: not trusted")
    editor.status.click()
    editor.page.get_by_role("button", name="Trust", exact=True).click()
    expect(editor.status).to_be_hidden()
    editor.command("View: Close All Editors")
    editor.open("train.py")
    expect(editor.status).to_have_attribute("aria-label", re.compile("no target is configured"))
    editor.click_lens("Capture this script with shardlens")
    expect(editor.picker).to_contain_text("The world size")
    editor.answer("2 --note 'two words'")
    # Here, so that a first capture that fails is the error of every test, with no further wait.
    ended = editor.status.filter(has_text=re.compile("up to date|failed"))
    expect(ended).to_be_visible()
    assert "up to date" in ended.inner_text(), ended.get_attribute("aria-label")


@pytest.fixture
def code(session):
    session.reset()
    yield session
    assert (session.project / "train.py").read_text() == SCRIPT.read_text()


def test_the_script_is_saved_as_a_target(code):
    [target] = tomllib.loads((code.project / "shardlens.toml").read_text())["target"]
    assert (target["script"], target["world-size"]) == ("train.py", 2)
    assert target["args"] == ["--note", "two words"]
    expect(code.status).to_contain_text("train, rank 0: up to date")
    expect(code.source).not_to_contain_text("Capture this script")


def test_the_hover_stands_beside_the_python_servers(code):
    hover = code.hover("hidden =")
    expect(hover).to_contain_text("hidden: DTensor(f32[4, 32], S(1))")
    expect(hover).to_contain_text("from the Python server")
    hover.get_by_text("open in graph").click()
    showing(code.cursor_line, "from_local")


def test_hints_can_be_switched_off(code):
    expect(code.lines).to_contain_text("f32[4, 32] S(1)")
    code.command("shardlens: Toggle Inlay Hints")
    expect(code.lines).not_to_contain_text("S(1)")
    code.command("shardlens: Toggle Inlay Hints")
    expect(code.lines).to_contain_text("f32[4, 16] · all_reduce on tp")


def test_an_unsaved_edit_changes_the_hover(code):
    code.go_to("32")
    code.page.keyboard.press("Shift+End")
    code.page.keyboard.insert_text("48")
    expect(code.lines).to_contain_text("f32[4, 48] S(1)")
    expect(code.hover("hidden =")).to_contain_text("local f32[4, 24]")


def test_a_graph_break_and_its_quick_fix(code):
    expect(code.source.locator(".squiggly-warning")).to_have_count(1)
    expect(code.hover("print")).to_contain_text("graph-break")
    code.page.keyboard.press("Control+.")
    expect(code.page.locator(".action-widget .focused")).to_contain_text("Suppress graph-break")
    code.page.keyboard.press("Enter")
    expect(code.source).to_contain_text("# shardlens: ignore[graph-break]")
    expect(code.source.locator(".squiggly-warning")).to_have_count(0)


def test_jumps_between_source_and_graph(code):
    code.go_to("gelu")
    code.command("shardlens: Show in Graph")
    showing(code.cursor_line, "aten.gelu")
    expect(code.page.locator(".editor-group-container")).to_have_count(2)
    code.go_to("gelu")
    code.command("shardlens: Show in Graph")
    showing(code.cursor_line, "gelu_backward")

    code.go_to("import torch")
    code.page.locator(".tab").filter(has_text=".shardlens").click()
    code.command("shardlens: Show in Source")
    expect(code.active_tab).to_contain_text("train.py")
    code.expect_cursor(place_of("gelu")[0])


def test_a_code_lens_opens_a_graph_that_folds(code):
    code.click_lens("Open joint graph")
    expect(code.active_tab).to_contain_text("joint.shardlens")
    code.command("shardlens: Choose Graph Level, Part or Pass...")
    code.pick("Forward")
    expect(code.active_tab).to_contain_text("forward.shardlens")
    expect(code.active).to_contain_text("aten.gelu")
    code.command("Fold All")
    expect(code.active).not_to_contain_text("aten.gelu")


def test_the_side_view_leads_to_the_source_and_to_shards(code):
    code.page.locator(".activitybar").get_by_role("tab", name="shardlens").click()
    expect(code.row("rank 0 is at 0")).to_contain_text("tp")
    code.row("256 B all_reduce on tp").click()
    showing(code.cursor_line, "self.")
    code.row(re.compile("^down")).click()
    code.expect_cursor(place_of("self.down =")[0])
    code.row(re.compile("^down")).locator(".monaco-tl-twistie").click()
    code.row("S(1) on tp · f32[16, 32] · 1 KiB").hover()
    code.row("S(1) on tp").get_by_label("Show Shards").click()
    expect(code.picture().locator(".ranks")).to_contain_text("[:, 16:32]")


def test_the_picture_of_uneven_shards(code):
    code.hover("table").get_by_text("show shards").click()
    expect(code.picture().locator(".shard")).to_have_text(["tp 0", "tp 1"])
    expect(code.picture().locator(".ranks tr").last).to_contain_text("[3:5, :]")
    code.go_to("5, 4")
    code.page.keyboard.insert_text("1")
    expect(code.picture().locator(".ranks tr").last).to_contain_text("[8:15, :]")


@pytest.mark.slow
def test_another_rank_and_the_output(code):
    code.status.click()
    code.pick("Choose rank...")
    expect(code.picker).to_contain_text("From 0 to 1")
    code.answer("1")
    expect(code.status).to_contain_text("rank 1: up to date")
    expect(code.hover("table")).to_contain_text("32 B on rank 1")
    code.command("shardlens: Show Script's Output")
    expect(code.active_tab).to_contain_text(".log")
    expect(code.active).to_contain_text("half way")


def test_validation_can_be_cancelled(code):
    code.command("shardlens: Validate")
    expect(code.notifications).to_contain_text("Validating train")
    code.notifications.get_by_role("button", name="Cancel").click()
    expect(code.notifications.get_by_text("Validating train")).to_have_count(0)
    expect(code.status).to_contain_text("up to date")


@pytest.mark.slow
def test_restart(code):
    code.command("shardlens: Restart Server")
    expect(code.hover("hidden =")).to_contain_text("from the Python server")
    expect(code.status).to_contain_text("rank 0: up to date")
    expect(code.hover("hidden =")).to_contain_text("S(1)")
