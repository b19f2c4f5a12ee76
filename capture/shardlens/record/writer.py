"""Collects a trace's records and sends them in batches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from typing import Any

from shardlens.request import Record, Send

BATCH = 4096


class Writer:
    """Hands out the ids of every table (docs/protocol.md, "Records")."""

    def __init__(self, send: Send) -> None:
        self.records: list[Record] = []
        """Hot paths append to this directly. It is always the same list."""
        self.ops = 0
        """How many ops have begun."""
        self._send = send
        self._counts: Counter[str] = Counter()
        self._interned: dict[Hashable, int] = {}

    def define(self, *record: Any) -> int:
        """Writes a record that adds a row to the table named by its tag, and returns the id."""
        self.records.append(record)
        index = self._counts[record[0]]
        self._counts[record[0]] = index + 1
        return index

    def intern(self, *record: Hashable) -> int:
        """Like `define`, but equal records share one row."""
        index = self._interned.get(record)
        if index is None:
            index = self._interned[record] = self.define(*record)
        return index

    def write(self, *record: Any) -> None:
        self.records.append(record)

    def fact(self, kind: str, **fields: Any) -> None:
        self.records.append(("fact", {"kind": kind, **fields}))

    def mark(self, name: str) -> None:
        self.records.append(("mark", name))
        self.flush()

    def flush(self) -> None:
        # A storage can be freed, and so add a record, at any moment.
        batch = self.records[:]
        del self.records[: len(batch)]
        if batch:
            self._send(batch)
