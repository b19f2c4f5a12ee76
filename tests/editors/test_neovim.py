"""The plugin in the newest and the oldest Neovim, against the real server and torch."""

import re
import shlex
import sys
import tomllib

import pytest

from editors.neovim import Neovim
from editors.tools import (
    SCRIPT,
    add_pipeline,
    eventually,
    new_project,
    own_cache,
    place_of,
    showing,
    tool,
)
from support.program import PROGRAM

# Capturing a pipeline takes long, so the usual suite does it in one Neovim.
mostly_on_the_newest = pytest.mark.parametrize(
    "session", ["editors", pytest.param("oldest-neovim", marks=pytest.mark.slow)], indirect=True
)


def new_environment(folder):
    """Stands for a virtual environment with torch and the program under test."""
    (folder / "bin").mkdir()
    (folder / "bin" / "shardlens").symlink_to(PROGRAM)
    python = folder / "bin" / "python"
    python.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    python.chmod(0o755)
    return folder


@pytest.fixture(scope="module", params=["editors", "oldest-neovim"])
def session(request, tmp_path_factory):
    """Starts as a new user does: one line of configuration, and a script with none."""
    project = new_project(tmp_path_factory.mktemp("neovim") / "my project")
    environment = new_environment(tmp_path_factory.mktemp("environment"))
    variables = {"VIRTUAL_ENV": environment, **own_cache(environment)}
    editor = Neovim(tool("nvim", request.param), project, variables)
    try:
        editor.run("edit train.py")
        showing(editor.notices, ":Shardlens add")
        editor.api.exec_lua("_G.typed = '2 --note'")
        editor.run("Shardlens add")
        yield editor
    finally:
        editor.close()


@pytest.fixture
def nvim(session):
    session.reset()
    yield session
    assert session.lua("vim.v.errmsg") == ""
    assert (session.project / "train.py").read_text() == SCRIPT.read_text()


@pytest.fixture
def staged(nvim):
    """In the pipeline's buffer, at rank 0."""
    add_pipeline(nvim.project)
    nvim.run("edit pipeline.py")
    showing(nvim.status, "stages, rank")
    nvim.run("Shardlens rank 0")
    showing(nvim.status, "stages, rank 0 (stage 0, pp=0 dp=0): up to date")
    return nvim


def test_the_script_is_saved_as_a_target(nvim):
    [target] = tomllib.loads((nvim.project / "shardlens.toml").read_text())["target"]
    assert (target["script"], target["world-size"], target["args"]) == ("train.py", 2, ["--note"])
    assert "[train, rank 0: up to date]" in nvim.screen()


def test_hover(nvim):
    hover = nvim.hover("hidden =")
    assert "hidden: DTensor(f32[4, 32], S(1))" in hover
    assert "local f32[4, 16]" in hover
    assert "all_reduce on tp" in nvim.hover("down(hidden)")


def test_hints_can_be_switched_off(nvim):
    showing(nvim.screen, "hidden f32[4, 32] S(1) = F.gelu")
    nvim.run("Shardlens hints off")
    showing(nvim.screen, "hidden = F.gelu")
    nvim.run("Shardlens hints")
    showing(nvim.screen, "hidden f32[4, 32] S(1) = F.gelu")


def test_an_unsaved_edit_changes_the_hover(nvim):
    nvim.run("%s/HIDDEN = 32/HIDDEN = 48/")
    showing(nvim.screen, "hidden f32[4, 48] S(1) =")
    assert "local f32[4, 24]" in nvim.hover("hidden =")


def test_hints_follow_a_capture_that_ends_while_their_buffer_is_hidden(nvim):
    nvim.run("%s/HIDDEN = 32/HIDDEN = 64/ | enew")
    overview = "vim.lsp.get_clients()[1]:request_sync('shardlens/overview', {}, 60000).result"
    eventually(lambda: str(nvim.lua(overview)), lambda text: "f32[64, 16]" in text)
    nvim.run("buffer train.py")
    showing(nvim.screen, "hidden f32[4, 64] S(1) =")


def test_half_typed_code_is_stale(nvim):
    nvim.run("$put ='x = f('")
    showing(nvim.status, "stale")
    assert "S(1)" in nvim.hover("hidden =")


def test_a_graph_break_and_its_quick_fix(nvim):
    def graph_breaks():
        found = nvim.lua("vim.diagnostic.get(0, { severity = 'WARN' })")
        return [one["lnum"] + 1 for one in found if one["code"] == "graph-break"]

    assert eventually(graph_breaks) == [place_of("print")[0]]
    nvim.go_to("print")
    nvim.api.exec_lua("_G.wanted = 'Suppress graph-break'")
    nvim.keys("gra")
    showing(nvim.line, "# shardlens: ignore[graph-break]")
    eventually(graph_breaks, lambda lines: not lines)


def test_jumps_between_source_and_graph(nvim):
    def jump_from_source():
        nvim.go_to("gelu")
        nvim.run("Shardlens jump")
        showing(nvim.filetype, "shardlens")
        return nvim.line()

    assert "aten.gelu" in jump_from_source()
    assert len(nvim.api.windows) == 2
    nvim.keys("<CR>")
    showing(nvim.filetype, "python")
    assert nvim.api.current.window.cursor[0] == place_of("gelu")[0]
    assert "gelu_backward" in jump_from_source()
    assert len(nvim.api.windows) == 2


def test_a_second_jump_crosses_from_the_forward_part_to_the_backward(nvim):
    nvim.run("Shardlens graph forward")
    showing(nvim.text, "forward graph of train")
    for op in ("aten.gelu(", "gelu_backward"):
        nvim.run("wincmd p")
        nvim.go_to("gelu")
        nvim.run("Shardlens jump")
        showing(nvim.line, op)
    assert "backward graph of train" in nvim.text()


def test_an_edit_is_compared_with_the_last_commit(nvim):
    nvim.run("Shardlens changes")
    assert "Start" in showing(nvim.text, "collectives: as before")
    changes = nvim.api.current.buffer
    nvim.run("wincmd p | %s/HIDDEN = 32/HIDDEN = 48/")
    showing(lambda: nvim.text(changes), "parameters: 2.4 KiB -> 3.4 KiB (+1 KiB)")
    showing(lambda: nvim.text(changes), "estimated step on h100: ")


def test_the_estimate_leads_to_its_costliest_line(nvim):
    nvim.run("Shardlens estimate")
    assert "fits: " in showing(nvim.text, "estimate for h100: ")
    nvim.api.call("search", r"costliest lines:\n\zs")
    line = int(re.search(r"train\.py:(\d+)", nvim.line())[1])
    nvim.keys("<CR>")
    eventually(nvim.filetype, lambda filetype: filetype == "python")
    assert nvim.api.call("line", ".") == line


@mostly_on_the_newest
def test_settings_are_compared_in_a_terminal(nvim):
    nvim.run("Shardlens compare --vary a=$HOME,; -- {a}")
    table = showing(nvim.text, "Best: a=")
    assert "  $HOME " in table and "  ; " in table
    nvim.run("bdelete!")


def test_the_graph_is_highlighted_folds_and_follows_edits(nvim):
    nvim.run("Shardlens graph local forward")
    showing(nvim.filetype, "shardlens")
    text = "\n".join(nvim.api.current.buffer)
    assert "all_reduce" in text
    assert "gelu_backward" not in text
    nvim.api.call("search", "aten.gelu")
    eventually(lambda: nvim.lua("vim.lsp.semantic_tokens.get_at_pos()"))
    eventually(lambda: nvim.lua("vim.fn.foldlevel('.')"))

    graph = nvim.api.current.buffer
    nvim.run("wincmd p | %s/HIDDEN = 32/HIDDEN = 48/")
    showing(lambda: "\n".join(graph), "f32[4, 24]")


def test_a_code_lens_opens_the_graph(nvim):
    showing(nvim.screen, "Open joint graph")
    nvim.go_to("def forward")
    nvim.api.exec_lua("_G.wanted = 'Open joint graph'; vim.lsp.codelens.run()")
    showing(nvim.filetype, "shardlens")


def test_collectives_fill_the_quickfix_list(nvim):
    nvim.run("Shardlens collectives")
    showing(nvim.filetype, "qf")
    assert "256 B all_reduce on tp" in nvim.line()
    nvim.keys("<CR>")
    assert "self." in nvim.line()


def test_another_rank(nvim):
    nvim.run("Shardlens rank 1")
    showing(nvim.status, "rank 1: up to date")
    showing(lambda: nvim.hover("table"), "local f32[2, 4], 32 B on rank 1")
    nvim.run("Shardlens rank 0")
    showing(nvim.status, "rank 0")


def test_the_output(nvim):
    nvim.run("Shardlens output")
    showing(nvim.line, "half way")


def test_validation_can_be_cancelled(nvim):
    nvim.run("Shardlens validate")
    showing(nvim.status, "validating")
    nvim.run("Shardlens cancel")
    showing(nvim.notices, "cancelled")
    showing(nvim.status, "up to date")
    nvim.run("Shardlens cancel")
    showing(nvim.notices, "no validation is running")


def test_completion_help_and_mistakes(nvim):
    def complete(line):
        return nvim.api.call("getcompletion", line, "cmdline")

    assert complete("Shardlens r") == ["rank", "restart"]
    assert complete("Shardlens target ") == ["train"]
    assert complete("vertical Shardlens graph local b") == ["backward", "bucket"]
    for command, answer in [
        ("graph sideways", "'sideways' is none of: auto"),
        ("rank x", "must be a number"),
        ("rank 7", "rank"),
        ("fly", "'fly' is none of: add"),
    ]:
        nvim.api.exec_lua("_G.notices = {}")
        nvim.run(f"Shardlens {command}")
        showing(nvim.notices, answer)
    nvim.run("help shardlens")
    help_text = "\n".join(nvim.api.current.buffer)
    assert [name for name in complete("Shardlens ") if name not in help_text] == []


def test_python_features_are_left_to_other_servers(nvim):
    for method in ("definition", "documentSymbol", "formatting", "completion"):
        filters = f"{{ bufnr = 0, method = 'textDocument/{method}' }}"
        assert nvim.lua(f"#vim.lsp.get_clients({filters})") == 0


def test_restart_and_health(nvim):
    client = "(vim.lsp.get_clients({ bufnr = 0 })[1] or {}).id"
    before = nvim.lua(client)
    nvim.run("Shardlens restart")
    eventually(lambda: nvim.lua(client), lambda now: now and now != before)
    showing(nvim.status, "up to date")
    assert "S(1)" in nvim.hover("hidden =")
    nvim.run("checkhealth shardlens")
    report = showing(lambda: "\n".join(nvim.api.current.buffer), "up to date")
    assert "ERROR" not in report


@mostly_on_the_newest
def test_commands_act_on_the_target_of_the_current_buffer(staged):
    nvim = staged
    nvim.run("Shardlens graph")
    showing(nvim.text, "graph of stages, rank 0")
    graph = nvim.api.current.buffer
    nvim.run("wincmd p | buffer train.py | Shardlens validate")
    showing(nvim.status, "train, rank 0: validating")
    nvim.run("Shardlens cancel")
    showing(lambda: nvim.text(graph), "graph of train, rank 0")


@mostly_on_the_newest
def test_every_view_follows_the_rank_and_outlasts_a_restart(staged):
    nvim = staged

    def collectives():
        return str(nvim.api.call("getqflist", {"title": 0, "items": 0}))

    nvim.run("Shardlens graph")
    showing(nvim.text, "graph of stages, rank 0")
    graph = nvim.api.current.buffer
    nvim.run("wincmd p | Shardlens collectives")
    showing(nvim.filetype, "qf")
    assert "all_reduce on dp" not in showing(collectives, "collectives of stages, rank 0")
    nvim.run("wincmd p | Shardlens rank stage=1 dp=1")
    showing(nvim.status, "stages, rank 3 (stage 1, pp=1 dp=1): up to date")
    showing(lambda: nvim.text(graph), "graph of stages, rank 3")
    assert "all_reduce on dp" in showing(collectives, "collectives of stages, rank 3")
    nvim.run("vertical resize 170")  # The oldest Neovim puts lenses at the end of the line.
    showing(nvim.screen, "on rank 3")

    nvim.run("Shardlens restart")
    showing(nvim.status, "stages, rank 3 (stage 1, pp=1 dp=1): up to date")
    nvim.run("Shardlens rank dp=0")
    showing(lambda: nvim.text(graph), "graph of stages, rank 2")
    nvim.run("Shardlens rank tp=1")
    showing(nvim.notices, "the mesh has no axis `tp`; it has pp, dp")


@pytest.mark.slow
def test_a_target_with_a_typo_is_edited_and_removed_and_its_hang_is_drawn(staged):
    nvim = staged
    configuration = nvim.project / "shardlens.toml"
    before = configuration.read_text()
    nvim.run("Shardlens add 4 --hnag")
    showing(nvim.status, "pipeline, rank 0: failed")
    assert "--world-size" not in showing(lambda: str(nvim.lua("vim.diagnostic.get(0)")), "edit the")
    nvim.api.exec_lua("_G.typed = '4 --hang'")
    nvim.run("Shardlens edit")
    showing(nvim.status, "up to date")

    nvim.run("Shardlens hang")
    assert "waits in all_reduce on world" in showing(nvim.text, "rank 1 (stage 0)")
    nvim.api.call("search", "■ waits in barrier")
    nvim.keys("<CR>")
    showing(nvim.line, "dist.barrier()")

    nvim.run("Shardlens evidence")
    showing(nvim.line, "dist.all_reduce(torch.ones(1))")
    nvim.run("lnext")
    assert "dist.barrier()" in nvim.line()

    nvim.run("Shardlens delete pipeline")
    showing(nvim.status, "stages, rank 0")
    assert configuration.read_text() == before
