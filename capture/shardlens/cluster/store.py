"""The store that a rank gets in place of a `TCPStore`."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from shardlens.cluster.peers import Peers


class SharedStore(dist.Store):
    def __init__(self, peers: Peers) -> None:
        super().__init__()
        self._peers = peers

    def set(self, key: str, value: str | bytes) -> None:
        self._peers.access_store("set", key, _as_bytes(value))

    def get(self, key: str) -> bytes:
        value = self._peers.access_store("get", key)
        if value is None:
            self._peers.note_missing("Store.get")
        return value or b""

    def add(self, key: str, amount: int) -> int:
        return self._peers.access_store("add", key, amount)

    def compare_set(self, key: str, expected: str | bytes, desired: str | bytes) -> bytes:
        return self._peers.access_store("compare_set", key, _as_bytes(expected), _as_bytes(desired))

    def check(self, keys: list[str]) -> bool:
        return self._peers.access_store("check", keys)

    def wait(self, keys: list[str], *timeout: Any) -> None:
        self._peers.access_store("wait", keys)

    def delete_key(self, key: str) -> bool:
        return self._peers.access_store("delete_key", key)

    def num_keys(self) -> int:
        return self._peers.access_store("num_keys")


def _as_bytes(value: str | bytes) -> bytes:
    return value.encode() if isinstance(value, str) else value
