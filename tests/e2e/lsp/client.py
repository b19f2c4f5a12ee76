"""A pytest-lsp client of `shardlens serve`, with an editor's few gestures."""

import asyncio
import contextlib
import re
import time
import uuid
from pathlib import Path

import pytest_lsp
from lsprotocol import types

from support.program import PROGRAM, environment

TIMEOUT = 300


class Editor:
    def __init__(self, folder):
        self.folder = folder
        self.texts = {}
        self.version = 0
        self.questions = []
        self.client = pytest_lsp.make_test_lsp_client()
        self.client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)(lambda p: self.questions.append(p))
        for method in (
            types.CLIENT_REGISTER_CAPABILITY,
            types.WORKSPACE_CODE_LENS_REFRESH,
            types.WORKSPACE_INLAY_HINT_REFRESH,
            types.WORKSPACE_SEMANTIC_TOKENS_REFRESH,
        ):
            self.client.feature(method)(lambda *_: None)

    def uri(self, name):
        return (self.folder / name).as_uri()

    def document(self, name):
        return types.TextDocumentIdentifier(self.uri(name))

    def open(self, name):
        self.texts[name] = (self.folder / name).read_bytes().decode()
        item = types.TextDocumentItem(self.uri(name), "python", self.version, self.texts[name])
        self.client.text_document_did_open(types.DidOpenTextDocumentParams(item))

    def position(self, name, snippet, offset=0):
        """Where `snippet` first stands, in UTF-16 units."""
        lines = self.texts[name][: self.texts[name].index(snippet) + offset].split("\n")
        return types.Position(len(lines) - 1, len(lines[-1].encode("utf-16-le")) // 2)

    def replace(self, name, old, new):
        """An unsaved edit."""
        self.change(name, self.position(name, old), self.position(name, old, len(old)), new)

    def change(self, name, start, end, new):
        self.version += 1
        text = self.texts[name]
        self.texts[name] = text[: _offset(text, start)] + new + text[_offset(text, end) :]
        self.client.text_document_did_change(
            types.DidChangeTextDocumentParams(
                types.VersionedTextDocumentIdentifier(uri=self.uri(name), version=self.version),
                [types.TextDocumentContentChangePartial(types.Range(start, end), new)],
            )
        )

    async def hover(self, name, snippet, cancel=False):
        """With `cancel`, a cancellation follows, which comes too late and must change nothing."""
        params = types.HoverParams(self.document(name), self.position(name, snippet))
        key = str(uuid.uuid4())
        answer = self.client.protocol.send_request(types.TEXT_DOCUMENT_HOVER, params, msg_id=key)
        if cancel:
            self.client.cancel_request(types.CancelParams(key))
        hover = await asyncio.wrap_future(answer)
        return hover.contents.value if hover else ""

    async def until_hover_has(self, name, snippet, text):
        """Waits for a hover that holds `text` and is not stale."""
        return await _until(
            lambda: self.hover(name, snippet),
            lambda hover: text in hover and "stale" not in hover.lower(),
        )

    async def status(self):
        return await self.client.protocol.send_request_async("shardlens/status", None)

    async def reach(self, *states):
        return await _until(self.status, lambda status: status.state in states)

    async def until_status_has(self, text):
        return await _until(self.status, lambda status: text in status.message)

    async def captured(self):
        """Waits for the end of the capture, and returns the status."""
        return await self.reach("current", "failed")

    async def command(self, name, **argument):
        params = types.ExecuteCommandParams(f"shardlens.{name}", [argument])
        return await self.client.workspace_execute_command_async(params)

    def server_memory(self):
        status = Path(f"/proc/{self.client._server.pid}/status").read_text()
        return 1024 * int(re.search(r"VmRSS:\s+(\d+)", status)[1])

    def diagnostics(self, name, rule):
        found = self.client.diagnostics.get(self.uri(name), ())
        return [diagnostic for diagnostic in found if diagnostic.code == rule]


@contextlib.asynccontextmanager
async def editor_in(folder, capabilities="visual-studio-code", **options):
    editor = Editor(folder)
    named = capabilities and pytest_lsp.client_capabilities(capabilities)
    capabilities = named or types.ClientCapabilities()
    capabilities.general = None  # For UTF-16.
    await editor.client.start_io(str(PROGRAM), "serve", env=environment())
    try:
        await editor.client.initialize_session(
            types.InitializeParams(
                capabilities=capabilities,
                workspace_folders=[types.WorkspaceFolder(folder.as_uri(), folder.name)],
                initialization_options={"trusted": True, **options},
            )
        )
        yield editor
        assert editor.client.error is None
        assert not [m for m in editor.client.log_messages if m.type == types.MessageType.Error]
    finally:
        await editor.client.shutdown_session()
        await editor.client.stop()


async def _until(fetch, is_done):
    deadline = time.monotonic() + TIMEOUT
    while not is_done(value := await fetch()):
        assert time.monotonic() < deadline, f"still {value!r}"
        await asyncio.sleep(0.1)
    return value


def _offset(text, position):
    lines = text.split("\n")
    before = lines[position.line].encode("utf-16-le")[: 2 * position.character].decode("utf-16-le")
    return sum(len(line) + 1 for line in lines[: position.line]) + len(before)
