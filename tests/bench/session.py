"""A blocking LSP client that adds as little as it can to the times that it measures."""

import json
import subprocess
import time
from pathlib import Path

from support.program import PROGRAM, environment

PATIENCE = 900
POLL_SECONDS = 0.005


class Session:
    """`shardlens serve` in the folder of `script`, with that file open."""

    def __init__(self, script):
        self.text = script.read_text()
        self.states = []
        self._document = {"uri": script.as_uri()}
        self._count = 0
        pipe = subprocess.PIPE
        self._server = subprocess.Popen(
            [PROGRAM, "serve"], stdin=pipe, stdout=pipe, env=environment()
        )
        self.request(
            "initialize",
            rootUri=script.parent.as_uri(),
            capabilities={"experimental": {"shardlens": True}},
            initializationOptions={"trusted": True},
        )
        self._send(method="initialized", params={})
        item = self._document | {"languageId": "python", "version": 0, "text": self.text}
        self._send(method="textDocument/didOpen", params={"textDocument": item})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.request("shutdown")
        self._send(method="exit")
        self._server.communicate()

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
        status = self.request("shardlens/status")
        assert status["state"] != "failed", status["message"]
        return status["state"]

    def wait_for_hover(self, snippet, text):
        _wait(lambda: text in (hover := self.hover(snippet)) and "stale" not in hover)

    def wait_until_current(self):
        _wait(lambda: self.state() == "current")

    def largest_process(self):
        """The peak resident bytes of the server or of a process under it that is alive."""
        return _largest_peak(self._server.pid)

    def request(self, method, **params):
        self._count += 1
        self._send(id=self._count, method=method, params=params)
        while True:
            message = self._receive()
            if message.get("method") == "shardlens/status":
                self.states.append(message["params"]["state"])
            elif "method" not in message:
                assert "error" not in message, message["error"]
                return message["result"]
            elif "id" in message:
                self._send(id=message["id"], result=None)

    def _send(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self._server.stdin.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
        self._server.stdin.flush()

    def _receive(self):
        length = int(self._server.stdout.readline().split(b":")[1])
        self._server.stdout.readline()
        return json.loads(self._server.stdout.read(length))


def _wait(is_done):
    deadline = time.monotonic() + PATIENCE
    while not is_done():
        assert time.monotonic() < deadline
        time.sleep(POLL_SECONDS)


def _largest_peak(pid):
    process = Path(f"/proc/{pid}")
    try:
        fields = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
        children = " ".join(path.read_text() for path in process.glob("task/*/children")).split()
    except OSError:
        return 0
    own = int(fields.get("VmHWM", "0").split()[0]) * 1024
    return max([own, *map(_largest_peak, children)])
