"""Turns Python's network off. Listening is harmless, and stays possible."""

from __future__ import annotations

import errno
import ipaddress
import os
import socket
from typing import Any

from shardlens.guard.hooks import Function, calling_package, redirect
from shardlens.guard.journal import Notes

REFUSAL = "shardlens keeps the network off"


def install(notes: Notes, scratch: str, allowed: bool) -> None:
    def use(target: str) -> None:
        if calling_package() == "shardlens":  # Validation's own rendezvous.
            return
        if allowed:
            notes.add("untracked")
            return
        notes.add("network", target)
        raise OSError(errno.ENETUNREACH, f"{REFUSAL} ({target})")

    def reach(sock: socket.socket, address: Any) -> None:
        if sock.family == socket.AF_UNIX:
            # multiprocessing's sockets are abstract, or lie in the run's temporary folder.
            if not os.fsdecode(address).startswith(("\0", f"{scratch}/")):
                use(os.fsdecode(address))
        elif sock.family in (socket.AF_INET, socket.AF_INET6):
            use(f"{address[0]}:{address[1]}")

    def connect(original: Function, sock: socket.socket, address: Any, /) -> Any:
        # Connecting a datagram socket sends nothing: it is how programs learn their own address.
        if sock.type == socket.SOCK_DGRAM and sock.family != socket.AF_UNIX and not allowed:
            return _leave_unconnected(sock)
        reach(sock, address)
        return original(sock, address)

    def connect_ex(original: Function, sock: socket.socket, address: Any, /) -> int:
        try:
            return connect(original, sock, address) or 0
        except OSError as failure:
            return failure.errno or errno.ENETUNREACH

    def sendto(original: Function, sock: socket.socket, /, *args: Any) -> Any:
        reach(sock, args[-1])
        return original(sock, *args)

    def sendmsg(original: Function, sock: socket.socket, /, *args: Any) -> Any:
        if len(args) > 3 and args[3] is not None:
            reach(sock, args[3])
        return original(sock, *args)

    def send(original: Function, sock: socket.socket, /, *args: Any) -> Any:
        try:
            return original(sock, *args)
        except OSError as failure:
            if failure.errno == errno.EDESTADDRREQ:
                use("a datagram")
            raise

    def look_up(original: Function, /, host: Any, *args: Any, **kwargs: Any) -> Any:
        if host and not _needs_no_name_server(os.fsdecode(host)):
            use(os.fsdecode(host))
        return original(host, *args, **kwargs)

    for method in (connect, connect_ex, sendto, sendmsg, send):
        redirect(socket.socket, method.__name__, method)
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        redirect(socket, name, look_up)


def _leave_unconnected(sock: socket.socket) -> None:
    if not sock.getsockname()[1]:
        sock.bind(("127.0.0.1" if sock.family == socket.AF_INET else "::1", 0))


def _needs_no_name_server(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return host in ("localhost", socket.gethostname())
    return True
