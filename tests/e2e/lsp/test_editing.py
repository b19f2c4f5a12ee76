"""Sessions with real torch. Each starts one worker, so each tells a long story."""

import asyncio
import random
import shutil
from pathlib import Path
from urllib.request import url2pathname

import pytest
from lsprotocol import types

from e2e.lsp.client import editor_in
from support.backend import share_backend
from support.program import WORKLOADS, write_files, write_targets

TRAIN = """
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    from model import Model

    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
    batch = distribute_tensor(torch.ones(8, 4, requires_grad=True), mesh, [Shard(0)])
    loss = torch.compile(Model())(batch).sum()
    loss.backward()
    print("trained")
"""
MODEL = """
    import torch


    class Model(torch.nn.Module):
        def forward(self, x):
            mark, doubled = "😀", x * 2
            print(mark)
            return doubled.relu()
"""
LINEAR = """
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    ROWS = 2
    torch.manual_seed(0)
    mesh = init_device_mesh("cpu", (2,))
    layer = parallelize_module(torch.nn.Linear(4, 4), mesh, ColwiseParallel(use_local_output=False))
    out = layer(torch.ones(ROWS, 4))
    out.full_tensor().square().mean().backward()
"""


async def test_the_decoder_shows_its_sharding_and_follows_an_unsaved_edit(tmp_path):
    shutil.copy(WORKLOADS / "decoder.py", tmp_path)
    write_targets(tmp_path, {"decoder.py": {"world-size": 8}})
    async with editor_in(tmp_path) as editor:
        editor.open("decoder.py")
        hover = await editor.until_hover_has("decoder.py", "normed =", "DTensor")
        assert "DTensor(f32[1, 128, 256], S(1))" in hover
        assert any("tp" in line and "Shard(1)" in line for line in hover.splitlines())

        editor.replace("decoder.py", "Size(2, 256,", "Size(2, 512,")
        assert "stale" in (await editor.hover("decoder.py", "normed =")).lower()
        hover = await editor.until_hover_has("decoder.py", "normed =", "DTensor")
        assert "DTensor(f32[1, 128, 512], S(1))" in hover

        await _check_the_estimates(editor)

        first_capture = next(iter(editor.client.progress_reports.values()))
        assert first_capture[0].title == "Capturing decoder.py"
    assert (tmp_path / "decoder.py").read_text() == (WORKLOADS / "decoder.py").read_text()


async def _check_the_estimates(editor):
    hover = await editor.until_hover_has("decoder.py", "(x)) * self.up", "estimate for h100: ")
    assert "µs backward (" in hover
    params = types.CodeLensParams(editor.document("decoder.py"))
    titles = [
        lens.command.title for lens in await editor.client.text_document_code_lens_async(params)
    ]
    assert sum(title.startswith("estimate: ") and "% of the step" in title for title in titles) == 3
    assert sum(title.startswith("estimate for h100: ") and "fits" in title for title in titles) == 1


@pytest.mark.compat
async def test_a_session_in_an_imported_file(tmp_path):
    write_files(tmp_path, {"train.py": TRAIN, "model.py": MODEL})
    train, model = tmp_path / "train.py", tmp_path / "model.py"
    model.write_bytes(model.read_bytes().replace(b"\n", b"\r\n"))
    write_targets(tmp_path, {"train.py": {"world-size": 2}})
    async with editor_in(tmp_path, "neovim") as editor:
        # Results come before any file is open.
        assert (await editor.captured()).state == "current"
        [found] = editor.diagnostics("model.py", "graph-break")
        assert found.range.start.line == 6

        editor.open("model.py")
        assert "DTensor(f32[8, 4], S(0))" in await editor.hover("model.py", "doubled =")
        await _check_that_a_comment_starts_nothing(editor)
        await _check_the_graph(editor)
        await _check_the_quick_fix(editor)

        editor.replace("model.py", "x * 2", "x.t() * (2")
        await editor.reach("stale")
        assert "f32[8, 4]" in await editor.hover("model.py", "x):")

        editor.replace("model.py", "(2", "2")
        await editor.until_hover_has("model.py", "doubled =", "DTensor(f32[4, 8], S(1))")

        editor.replace("model.py", "doubled.relu()", "doubled.relu().no_such_method()")
        assert "no_such_method" in (await editor.reach("failed")).message
        [error] = editor.diagnostics("model.py", "runtime-error")
        assert error.range.start.line == 7
        assert "f32[4, 8]" in await editor.hover("model.py", "doubled =")

        # The client does not tell of this change.
        train.write_text(train.read_text().replace("8, 4", "6, 4"))
        await editor.until_hover_has("model.py", "doubled =", "f32[4, 6]")


async def test_a_client_without_capabilities_makes_2000_edits_and_validates(tmp_path):
    share_backend()
    write_files(tmp_path, {"train.py": LINEAR})
    write_targets(tmp_path, {"train.py": {"world-size": 2}})
    chance = random.Random(0)
    async with editor_in(tmp_path, capabilities=None) as editor:
        editor.open("train.py")
        rows, memory = 2, []
        for edit in range(2000):
            editor.replace("train.py", f"ROWS = {rows}", f"ROWS = {rows + 1}")
            rows += 1
            hover = await editor.hover("train.py", "out =", cancel=chance.random() < 0.3)
            assert not hover or "stale" in hover or f"f32[{rows}, 2]" in hover
            if edit % 250 == 0:
                await editor.until_hover_has("train.py", "out =", f"f32[{rows}, 2]")
                memory.append(editor.server_memory())
        assert memory[-1] - memory[1] < 16 << 20

        result = await editor.command("validate")
        assert result["passed"], result["summary"]


async def test_bad_input_is_explained_and_the_server_lives_on(tmp_path):
    write_files(tmp_path, {"train.py": "import os\nos.abort()\n"})
    write_targets(tmp_path, {"train.py": {"world-size": 2, "wordl-size": 2}})
    async with editor_in(tmp_path, "emacs") as editor:
        assert "wordl-size" in (await editor.reach("failed")).message

        write_targets(tmp_path, {"missing.py": {"world-size": 2}})
        await editor.until_status_has("missing.py")

        write_targets(tmp_path, {"train.py": {"world-size": 2}})
        await editor.until_status_has("SIGABRT")
        assert editor.diagnostics("train.py", "capture-failure")

        editor.open("train.py")
        editor.replace("train.py", "os.abort()", "raise SystemExit")
        await editor.until_status_has("exited")
        [limit] = editor.client.diagnostics[editor.uri("train.py")]
        assert (limit.code, limit.range.start.line) == ("simulation-limit", 1)

        editor.replace("train.py", "raise SystemExit", "import torch\nones = torch.ones(3)")
        await editor.until_hover_has("train.py", "ones =", "f32[3]")


async def test_an_untrusted_folder_runs_nothing(tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!/bin/sh\ntouch '{tmp_path}/ran'\n")
    python.chmod(0o755)
    write_files(tmp_path, {"train.py": TRAIN})
    write_targets(tmp_path, {"train.py": {"world-size": 2}})
    for trusted in (False, True):
        async with editor_in(tmp_path, trusted=trusted, python=str(python)) as editor:
            editor.open("train.py")
            await editor.command("capture")
            await editor.reach("failed" if trusted else "untrusted")
            assert bool(editor.questions) != trusted
        assert (tmp_path / "ran").exists() == trusted


async def _check_that_a_comment_starts_nothing(editor):
    captures = len(editor.client.progress_reports)
    editor.replace("model.py", "import torch", "import  torch  # A comment.")
    await asyncio.sleep(1)  # Twice the longest pause before a capture.
    assert "stale" not in await editor.hover("model.py", "doubled =")
    assert len(editor.client.progress_reports) == captures


async def _check_the_graph(editor):
    lenses = await editor.client.text_document_code_lens_async(
        types.CodeLensParams(editor.document("model.py"))
    )
    assert lenses[0].range.start.line == 4
    assert lenses[0].command.command == "shardlens.openGraph"

    here = editor.position("model.py", "* 2")
    graph = await editor.command(
        "openGraph",
        textDocument={"uri": editor.uri("model.py")},
        position={"line": here.line, "character": here.character},
    )
    assert {node["phase"] for node in graph["nodes"]} == {"forward", "backward"}
    [shown] = editor.client.shown_documents
    lines = Path(url2pathname(shown.uri.removeprefix("file://"))).read_text().splitlines()
    assert "mul" in lines[shown.selection.start.line]

    source = await editor.client.text_document_definition_async(
        types.DefinitionParams(types.TextDocumentIdentifier(shown.uri), shown.selection.start)
    )
    assert source.uri == editor.uri("model.py")
    assert source.range.start == editor.position("model.py", "x * 2")


async def _check_the_quick_fix(editor):
    [found] = editor.diagnostics("model.py", "graph-break")
    context = types.CodeActionContext([found], only=[types.CodeActionKind.QuickFix])
    actions = await editor.client.text_document_code_action_async(
        types.CodeActionParams(editor.document("model.py"), found.range, context)
    )
    [edit] = actions[-1].edit.changes[editor.uri("model.py")]
    editor.change("model.py", edit.range.start, edit.range.end, edit.new_text)
    assert (await editor.captured()).state == "current"
    assert not editor.diagnostics("model.py", "graph-break")
