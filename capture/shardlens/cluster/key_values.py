"""The contents of the store that all ranks share. The matcher holds them."""

from __future__ import annotations

from collections import Counter
from typing import Any

from shardlens.cluster.calls import StoreAccess


class KeyValues:
    """The methods of `torch.distributed.Store`. None is the reply to a wait that was given up."""

    def __init__(self) -> None:
        self._values: dict[str, bytes] = {}
        self._file_changes: Counter[int] = Counter()

    def reply(self, access: StoreAccess) -> tuple[Any, dict[int, int]]:
        """Like a collective, a store orders the ranks' use of files."""
        self._file_changes |= Counter(access.file_changes)
        return getattr(self, access.method)(*access.arguments), dict(self._file_changes)

    def is_ready(self, access: StoreAccess) -> bool:
        if access.method == "get":
            return access.arguments[0] in self._values
        return access.method != "wait" or self.check(*access.arguments)

    def set(self, key: str, value: bytes) -> None:
        self._values[key] = value

    def get(self, key: str) -> bytes | None:
        return self._values.get(key)

    def add(self, key: str, amount: int) -> int:
        total = int(self._values.get(key, 0)) + amount
        self._values[key] = str(total).encode()
        return total

    def compare_set(self, key: str, expected: bytes, desired: bytes) -> bytes:
        if self._values.get(key, b"") == expected:
            self._values[key] = desired
        return self._values.get(key, expected)

    def check(self, keys: list[str]) -> bool:
        return all(key in self._values for key in keys)

    wait = check

    def delete_key(self, key: str) -> bool:
        return self._values.pop(key, None) is not None

    def num_keys(self) -> int:
        return len(self._values)
