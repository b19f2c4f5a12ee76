"""A blocking LSP client that adds as little as it can to the times that it measures."""

import contextlib
import json
import subprocess
import time
from pathlib import Path

from shardlens.worker.processes import family
from support.program import PROGRAM, environment

PATIENCE = 300
POLL_SECONDS = 0.005


class Session:
    """`shardlens serve` in `root` or the folder of `script`, with that file or `text` open."""

    def __init__(self, script, root=None, text=None):
        self.text = text or script.read_text()
        self.states = []
        self._document = {"uri": script.as_uri()}
        self._count = 0
        self._diagnostics = []
        pipe = subprocess.PIPE
        self.server = subprocess.Popen(
            [PROGRAM, "serve"], stdin=pipe, stdout=pipe, env=environment()
        )
        self.request(
            "initialize",
            rootUri=(root or script.parent).as_uri(),
            capabilities={"experimental": {"shardlens": True}},
            initializationOptions={"trusted": True},
        )
        self._send(method="initialized", params={})
        item = self._document | {"languageId": "python", "version": 0, "text": self.text}
        self._send(method="textDocument/didOpen", params={"textDocument": item})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self.server.poll() is None:
            self.request("shutdown")
            self._send(method="exit")
        self.server.communicate()

    def replace(self, old, new):
        assert old in self.text, old
        self.text = self.text.replace(old, new, 1)
        self._count += 1
        document = self._document | {"version": self._count}
        changes = {"textDocument": document, "contentChanges": [{"text": self.text}]}
        self._send(method="textDocument/didChange", params=changes)

    def hover(self, snippet):
        lines = self.text[: self.text.index(snippet)].split("\n")
        position = {"line": len(lines) - 1, "character": len(lines[-1])}
        found = self.request("textDocument/hover", textDocument=self._document, position=position)
        return found["contents"]["value"] if found else ""

    def hints(self, first_line, last_line):
        start, end = ({"line": line, "character": 0} for line in (first_line, last_line))
        span = {"start": start, "end": end}
        return self.request("textDocument/inlayHint", textDocument=self._document, range=span)

    def state(self):
        return self.request("shardlens/status")["state"]

    def diagnostics(self):
        """Those that are shown now."""
        self.state()
        return self._diagnostics

    def errors(self):
        return [found["message"] for found in self.diagnostics() if found["severity"] == 1]

    def wait_for_hover(self, snippet, text):
        wait_until(lambda: text in (hover := self.hover(snippet)) and "stale" not in hover)

    def wait_until_current(self):
        wait_until(lambda: self.state() in ("current", "failed"))
        assert not self.errors()

    def all_processes(self):
        """The bytes of the server and all under it, with shared pages counted once."""
        return sum(_bytes(f"/proc/{pid}/smaps_rollup", "Pss:") for pid in family(self.server.pid))

    def largest_process(self):
        """The peak resident bytes of the server or of a process under it that is alive."""
        return max(_bytes(f"/proc/{pid}/status", "VmHWM:") for pid in family(self.server.pid))

    def request(self, method, **params):
        self._count += 1
        self._send(id=self._count, method=method, params=params)
        while True:
            message = self._receive()
            if message.get("method") == "shardlens/status":
                self.states.append(message["params"]["state"])
            elif message.get("method") == "textDocument/publishDiagnostics":
                self._diagnostics = message["params"]["diagnostics"]
            elif "method" not in message:
                assert "error" not in message, message["error"]
                return message["result"]
            elif "id" in message:
                self._send(id=message["id"], result=None)

    def _send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.server.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self.server.stdin.flush()

    def _receive(self):
        length = int(self.server.stdout.readline().split(b":")[1])
        self.server.stdout.readline()
        return json.loads(self.server.stdout.read(length))


def wait_until(is_done):
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(POLL_SECONDS)


def _bytes(path, key):
    with contextlib.suppress(OSError):
        for line in Path(path).read_text().splitlines():
            if line.startswith(key):
                return int(line.split()[1]) * 1024
    return 0
