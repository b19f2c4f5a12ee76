"""Reads a trace's records, checked against their schema, for the tests of the worker."""

import functools
import json
from collections import defaultdict
from typing import NamedTuple

import jsonschema

from support.program import REPOSITORY

SCHEMA = json.loads((REPOSITORY / "protocol" / "trace.schema.json").read_text())


class Op(NamedTuple):
    name: str
    phase: str
    source: str  # The text of the user's expression.
    inputs: list
    collective: dict | None
    stream: int


class Trace:
    def __init__(self, records, checked=True):
        self.records = records
        self._tables = defaultdict(list)
        for record in records:
            if checked:
                _validator(record[0]).validate(record)
            self._tables["op" if record[0] == "enter" else record[0]].append(record[1:])

    @property
    def ending(self):
        return self._tables["end"][0][0]

    def facts(self, kind):
        """Each with the `source` text of its frame."""
        found = [fact for (fact,) in self._tables["fact"] if fact["kind"] == kind]
        return [fact | {"source": self._source(fact.get("frame", -1))} for fact in found]

    def stack_of(self, fact):
        """The names of its functions, outermost first."""
        names, frame = [], fact["frame"]
        while frame >= 0:
            _, name, frame = self._tables["frame"][frame]
            names.insert(0, name)
        return names

    def assert_finished(self):
        assert self.ending == "finished", self.facts("exception") + self.facts("limit")

    def ops(self):
        ops = []
        for call, context, _, inputs, *_ in self._tables["op"]:
            (call,) = self._tables["call"][call]
            frame, _, _, phase, _, _, _, *stream = self._tables["context"][context]
            types = [self._spell(value) for value in inputs]
            source, collective = self._source(frame), call.get("collective")
            ops.append(Op(call["name"], phase, source, types, collective, sum(stream)))
        return ops

    def collectives(self):
        """The phase, kind, bytes and source of each, but for those of set-up."""
        return [
            (op.phase, op.collective["kind"], op.collective["bytes"], op.source)
            for op in self.ops()
            if op.collective and op.phase != "setup"
        ]

    def sightings(self):
        """The text and the type of each expression that held a tensor."""
        return [(text, self._spell(value)) for text, value in self._seen_values()]

    def held(self, expression):
        return {spelled for text, spelled in self.sightings() if text == expression}

    def gradients_of(self, expression):
        values = {value for text, value in self._seen_values() if text == expression}
        return {self._spell(of) for value, of in self._tables["gradient"] if value in values}

    def is_made_up(self, expression):
        (value,) = {value for text, value in self._seen_values() if text == expression}
        return bool(self._tables["value"][value][4] & 1)

    def is_on_host(self, expression):
        (value,) = {value for text, value in self._seen_values() if text == expression}
        return self._tables["storage"][self._tables["value"][value][1]][1]

    def _seen_values(self):
        return [
            (self._text(place) + label, value)
            for place, _, subject, value, label in self._tables["seen"]
            if subject == "value"
        ]

    def _spell(self, value):
        (kind,) = self._tables["type"][self._tables["value"][value][0]]
        placements = [placement["text"] for placement in kind.get("placements", ())]
        return " ".join([f"{kind['dtype']}{kind['shape']}", *placements])

    def _source(self, frame):
        return "" if frame < 0 else self._text(self._tables["frame"][frame][0])

    def _text(self, place):
        file, line, column, end_line, end_column = self._tables["range"][place]
        lines = self._tables["file"][file][0]["text"].encode().split(b"\n")[line - 1 : end_line]
        lines[-1] = lines[-1][:end_column]
        return b"\n".join(lines)[column:].decode()


@functools.cache
def _validator(tag):
    assert {"$ref": f"#/$defs/{tag}"} in SCHEMA["oneOf"]
    return jsonschema.Draft202012Validator({"$defs": SCHEMA["$defs"], **SCHEMA["$defs"][tag]})
