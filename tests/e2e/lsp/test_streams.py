"""The program's ends of its standard streams. No Python worker starts here."""

import json
import os
import socket
import subprocess

import pytest

from support.program import PROGRAM


def frame(method, **fields):
    body = json.dumps({"jsonrpc": "2.0", "method": method, **fields}).encode()
    return b"Content-Length: %d\r\n\r\n%s" % (len(body), body)


def read_message(stream):
    length = int(stream.readline().removeprefix(b"Content-Length:"))
    stream.readline()
    return json.loads(stream.read(length))


INITIALIZE = frame("initialize", id=1, params={"capabilities": {}})
SHUTDOWN = frame("shutdown", id=2)


@pytest.mark.parametrize(
    ("messages", "status"),
    [
        (INITIALIZE + SHUTDOWN + frame("exit"), 0),
        (INITIALIZE + frame("exit"), 1),
        (INITIALIZE[:-5], 1),
        (b"", 1),
    ],
    ids=["shutdown", "no shutdown", "cut short", "empty"],
)
def test_the_exit_status(messages, status):
    process = subprocess.run([PROGRAM, "serve"], input=messages, capture_output=True, timeout=60)
    assert (process.returncode, process.stderr) == (status, b"")


@pytest.mark.parametrize("blocking", [True, False])
def test_a_socket_is_served_as_it_is_and_exit_does_not_wait_for_its_end(blocking):
    ours, theirs = socket.socketpair()
    theirs.setblocking(blocking)
    ours.settimeout(60)
    with (
        subprocess.Popen([PROGRAM, "serve"], stdin=theirs, stdout=theirs) as process,
        ours,
        theirs,
        ours.makefile("rb") as replies,
    ):
        ours.sendall(b"Content-Length: 70000000\r\n\r\n")
        assert "over the limit" in read_message(replies)["error"]["message"]
        ours.sendall(bytes(70_000_000) + INITIALIZE)
        assert read_message(replies)["result"]["capabilities"]["hoverProvider"]
        assert os.get_blocking(theirs.fileno()) == blocking
        ours.sendall(SHUTDOWN + frame("exit"))
        assert process.wait(timeout=60) == 0
