"""Writes ops to the trace, each with its place, and inside the DTensor-level op that is open."""

from __future__ import annotations

import sys
from collections.abc import Callable
from operator import attrgetter
from typing import Any

from shardlens.record.contexts import Contexts
from shardlens.record.stacks import NONE
from shardlens.record.values import Value, Values
from shardlens.record.writer import BATCH, Writer
from shardlens.tensors.operators import tensors_in

FAILED_OP = "__shardlens_op__"
"""The attribute of an exception that holds the outermost op which it passed through."""

Location = tuple[int, int]
"""An op's context and origin."""

_id_of = attrgetter("id")


class OpLog:
    def __init__(self, writer: Writer, contexts: Contexts, values: Values) -> None:
        self.has_places = True
        """Without it, no time is spent on finding where an op is."""
        self.enclosing: Location | None = None
        """That of the open DTensor-level op, which the ops inside share."""
        self._writer = writer
        self._contexts = contexts
        self._values = values

    def locate(self, creates: bool = False) -> Location:
        """Of an op that starts now."""
        if self.enclosing:
            return self.enclosing
        if not self.has_places:
            return NONE, NONE
        context = self._contexts.current(creates, sys._getframe(1))
        return context, self._contexts.place.op

    def write(
        self, call: int, location: Location, inputs: list[Value], outputs: list[Value] | None
    ) -> int:
        """Records a local op, without `outputs` if it raised, and returns its id."""
        writer = self._writer
        results = None if outputs is None else [*map(_id_of, outputs)]
        context, origin = location
        writer.records.append(("op", call, context, origin, [*map(_id_of, inputs)], results))
        op = writer.ops
        writer.ops += 1
        if self.enclosing is None:
            self._contexts.claim_nodes(op, self._contexts.place)
        if len(writer.records) > BATCH:
            writer.flush()
        return op

    def enclose(
        self,
        call: int,
        inputs: list[Value],
        run: Callable[[], Any],
        outputs: Callable[[Any], list[Value]] | None = None,
        creates: bool = False,
    ) -> Any:
        """Records a DTensor-level op around `run()`. `outputs` picks them from its result."""
        outer = self.enclosing
        context, origin = self.enclosing = self.locate(creates)
        place = self._contexts.place
        writer = self._writer
        writer.records.append(("enter", call, context, origin, [*map(_id_of, inputs)]))
        op = writer.ops
        writer.ops += 1
        results = None
        try:
            result = run()
            found = outputs(result) if outputs else map(self._values.of, tensors_in(result))
            results = [*map(_id_of, found)]
            return result
        except BaseException as error:
            setattr(error, FAILED_OP, op)
            raise
        finally:
            writer.records.append(("leave", results))
            self.enclosing = outer
            if outer is None:
                self._contexts.claim_nodes(op, place)
