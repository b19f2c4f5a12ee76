"""The packaged extension in real VS Code, against the real server and torch."""

import re
import tomllib

import pytest
from playwright.sync_api import expect

from editors.tools import PIPELINE, SCRIPT, add_pipeline, new_project, place_of, showing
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


@pytest.fixture
def staged(code):
    """On the pipeline's tab, at rank 0."""
    add_pipeline(code.project)
    code.open(PIPELINE.name)
    expect(code.status).to_contain_text("stages, rank")
    if "rank 0" not in code.status.inner_text():
        choose_rank(code, "0")
    expect(code.status).to_contain_text("stages, rank 0: up to date")
    return code


def choose_rank(code, answer):
    code.command("shardlens: Choose Rank...")
    expect(code.picker).to_contain_text("From 0 to")
    code.answer(answer)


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


def test_show_in_graph_goes_on_to_the_backward_after_a_jump_back(code):
    code.go_to("self.up(x)")
    code.page.keyboard.press("Control+k")
    code.page.keyboard.press("g")
    expect(code.active_tab).to_contain_text("joint.shardlens")
    showing(code.cursor_line, "from_local(x)")
    # The whole call is selected then, with the cursor behind it, in the call of `gelu`.
    code.command("shardlens: Show in Source")
    expect(code.active_tab).to_contain_text("train.py")
    code.command("shardlens: Show in Graph")
    showing(code.cursor_line, "aten.mm(up.grad, up.weight)")


def test_a_code_lens_opens_a_graph_that_folds(code):
    code.click_lens("Open joint graph")
    expect(code.active_tab).to_contain_text("joint.shardlens")
    code.command("shardlens: Choose Graph Level, Part or Pass...")
    code.pick("Forward")
    expect(code.active_tab).to_contain_text("forward.shardlens")
    expect(code.active).to_contain_text("aten.gelu")
    code.command("Fold All")
    expect(code.active).not_to_contain_text("aten.gelu")


def test_the_lenses_and_the_picker_agree_on_the_graph(code):
    code.click_lens("collectives move")
    expect(code.active_tab).to_contain_text("joint.local.shardlens")
    code.command("shardlens: Choose Graph Level, Part or Pass...")
    checked = code.picker.locator(".monaco-list-row:has(.codicon-check) .label-name")
    expect(checked).to_have_text(["Local level", "Joint", "No pass", "Recorded"])
    code.pick("Backward")
    expect(code.active_tab).to_contain_text("backward.local.shardlens")
    code.click_lens("Open joint graph")
    expect(code.active_tab).to_have_text("joint.shardlens")


@pytest.mark.slow
def test_the_exported_graph_and_its_parts_are_one_click_away(code):
    code.click_lens("exported")
    expect(code.beside).to_contain_text("exported by path")
    code.click_lens("its backward")
    expect(code.beside).to_contain_text("backward graph of train")
    expect(code.beside).to_contain_text("min-cut")


def test_lenses_are_short_and_keep_their_detail_for_the_pointer(code):
    expect(code.lens("collectives move")).to_have_attribute("title", re.compile("tp: .* forward"))
    expect(code.lens("on rank 0")).to_have_attribute("title", re.compile("parameters"))
    expect(code.lens("estimate for h100")).to_have_attribute("title", re.compile("MFU .* reserved"))
    assert max(map(len, code.source.locator(".codelens-decoration").all_inner_texts())) < 120


def test_a_lens_opens_the_estimate(code):
    code.click_lens("estimate for h100")
    expect(code.beside).to_contain_text("a step of train")
    expect(code.beside).to_contain_text("costliest lines")


@pytest.mark.slow
def test_settings_are_compared(code):
    code.command("shardlens: Compare Settings...")
    expect(code.picker.locator("input[type=text]")).to_have_value("--world-size 2,4")
    code.answer("--world-size 1,2")
    expect(code.page.locator(".part.panel")).to_contain_text(re.compile(r"Best:\son\s1\srank"))
    code.command("View: Toggle Panel Visibility")


def test_a_type_error_gets_no_graph_break(code):
    code.go_to("hidden =")
    code.page.keyboard.insert_text("for _ in range(2): x.sum(dimm=1); ")
    expect(code.status).to_contain_text("failed")
    expect(code.source.locator(".squiggly-error")).to_have_count(1)
    hover = code.hover("forward")
    expect(hover).to_contain_text("from the Python server")
    expect(hover).not_to_contain_text("graph-break")


@pytest.mark.slow
def test_an_edit_is_compared_with_the_last_commit(code):
    code.command("shardlens: Compare with the Last Commit")
    expect(code.beside).to_contain_text(re.compile(r"against\sthe\scommit\s\w+\sStart"))
    expect(code.beside).to_contain_text("collectives: as before")
    code.go_to("32")
    code.page.keyboard.press("Shift+End")
    code.page.keyboard.insert_text("48")
    expect(code.beside).to_contain_text(re.compile(r"parameters:.*->.*\(\+"))


def test_the_side_view_leads_to_the_source_and_to_shards(code):
    code.show_side_view("shardlens")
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


def test_the_picture_follows_a_tensor_that_moves(code):
    code.hover("table").get_by_text("show shards").click()
    expect(code.picture().locator(".note")).to_contain_text("rank 0 of train")
    code.go_to("HIDDEN")
    code.page.keyboard.insert_text("# A line above.\n")
    code.go_to("5, 4", lines_added=1)
    code.page.keyboard.insert_text("1")
    expect(code.picture().locator(".ranks tr").last).to_contain_text("[8:15, :]")
    expect(code.status).to_contain_text("up to date")
    expect(code.picture().locator(".stale")).to_have_count(0)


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
    choose_rank(code, "0")
    expect(code.status).to_contain_text("rank 0: up to date")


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


def test_commands_act_on_the_target_of_the_active_editor(staged):
    code = staged
    code.command("shardlens: Open Joint Graph")
    expect(code.beside).to_contain_text("graph of stages, rank 0")
    for script, target, last_rank in [(SCRIPT, "train", 1), (PIPELINE, "stages", 3)]:
        code.turn_to(script.name)
        expect(code.beside).to_contain_text(f"graph of {target}, rank 0")
        code.command("shardlens: Choose Rank...")
        expect(code.picker).to_contain_text(f"Rank of {target}. From 0 to {last_rank}")
        code.page.keyboard.press("Escape")
        code.command("shardlens: Validate")
        expect(code.notifications).to_contain_text(f"Validating {target}")
        expect(code.status).to_contain_text(f"{target}, rank 0: validating")
        code.notifications.get_by_role("button", name="Cancel").click()
        expect(code.status).to_contain_text("up to date")


@pytest.mark.slow
def test_every_view_follows_the_rank_and_outlasts_a_restart_and_a_reload(staged):
    code = staged

    def expect_the_last_rank():
        expect(code.status).to_contain_text("stages, rank 3: up to date")
        expect(code.place).to_have_text("stage 1, pp=1 dp=1")
        expect(code.beside).to_contain_text("graph of stages, rank 3")
        expect(code.lens("peak")).to_contain_text("on rank 3")
        expect(code.row("all_reduce on dp")).to_be_visible()

    code.show_side_view("shardlens")
    code.command("shardlens: Open Joint Graph")
    expect(code.active).to_contain_text("graph of stages, rank 0")
    expect(code.row("send on pp")).to_be_visible()
    expect(code.row("all_reduce on dp")).to_have_count(0)
    choose_rank(code, "stage=1")
    expect(code.status).to_contain_text("rank 2")
    choose_rank(code, "dp=1")
    expect_the_last_rank()

    code.command("shardlens: Restart Server")
    choose_rank(code, "dp=0")
    expect(code.beside).to_contain_text("graph of stages, rank 2")
    choose_rank(code, "3")
    expect_the_last_rank()
    code.reload()
    expect_the_last_rank()


@pytest.mark.slow
def test_a_target_with_a_typo_is_edited_and_removed_and_its_hang_is_drawn(staged):
    code = staged
    configuration = code.project / "shardlens.toml"
    before = configuration.read_text()
    code.command("shardlens: Capture This Script")
    expect(code.picker).to_contain_text("The world size")
    code.answer("4 --hnag")
    expect(code.status).to_contain_text("pipeline, rank 0: failed")
    hover = code.hover("parse_args", PIPELINE)
    expect(hover).to_contain_text("edit the target")
    expect(hover).not_to_contain_text("--world-size")

    code.command("shardlens: Edit Target...")
    expect(code.picker.locator("input[type=text]")).to_have_value("4 --hnag")
    code.answer("4 --hang")
    code.go_to("dist.barrier", PIPELINE)
    code.click_lens("Show where each rank stands")
    expect(code.beside).to_contain_text("rank 1 (stage 0)")
    lane = code.beside.locator(".view-line", has_text="■ waits in barrier").first
    lane.click(position={"x": 5, "y": 5})
    code.command("shardlens: Show in Source")
    code.expect_cursor(place_of("dist.barrier", PIPELINE)[0])

    code.command("shardlens: Walk the Finding's Evidence")
    expect(code.picker).to_contain_text("collective-mismatch")
    code.expect_cursor(place_of("dist.all_reduce(torch.ones", PIPELINE)[0])
    code.page.keyboard.press("ArrowDown")
    code.expect_cursor(place_of("dist.barrier", PIPELINE)[0])
    code.page.keyboard.press("Enter")
    expect(code.picker).to_be_hidden()
    expect(code.source.locator(".monaco-editor.focused")).to_be_visible()

    code.command("shardlens: Remove Target...")
    code.pick("pipeline")
    expect(code.status).to_contain_text("stages, rank 0")
    assert configuration.read_text() == before
