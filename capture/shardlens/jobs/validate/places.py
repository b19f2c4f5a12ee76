"""Reads back, from a rank's trace, where its contexts are."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

from shardlens.jobs.validate.outline import Frame, Place
from shardlens.request import Record

_KEPT = {"file", "range", "frame", "context", "module", "fact"}


class Places:
    def __init__(self) -> None:
        self._tables: dict[str, list[Record]] = defaultdict(list)
        self._stacks: dict[int, tuple[Frame, ...]] = {-1: ()}

    def add(self, records: list[Record]) -> None:
        for record in records:
            if record[0] in _KEPT:
                self._tables[record[0]].append(record)

    def by_context(self) -> list[Place]:
        paths = {module["id"]: module["path"] for _, module in self._tables["module"]}
        return [
            Place(self.stack(frame), paths.get(module), module, phase, agent)
            for _, frame, module, _, phase, _, agent, *_ in self._tables["context"]
        ]

    def texts(self) -> dict[str, str]:
        return {file["path"]: file["text"] for _, file in self._tables["file"]}

    def endings(self) -> list[dict[str, Any]]:
        """The exception or the limit that ended the run, if one did."""
        return [
            {key: value for key, value in fact.items() if key not in ("frame", "op")}
            | {"stack": self.stack(fact.get("frame", -1))}
            for _, fact in self._tables["fact"]
            if fact["kind"] in ("exception", "limit")
        ]

    def stack(self, frame: int) -> tuple[Frame, ...]:
        if frame not in self._stacks:
            _, position, function, caller = self._tables["frame"][frame]
            _, file, *points = self._tables["range"][position]
            path = self._tables["file"][file][1]["path"]
            self._stacks[frame] = (*self.stack(caller), Frame(path, tuple(points), function))
        return self._stacks[frame]
