"""Lets the first rank run a script's imports for all, and go on as each rank where they diverge."""

from __future__ import annotations

import random
import sys
from typing import Any

import torch

from shardlens import guard
from shardlens.patching.patches import Function, Patches
from shardlens.record.session import Session
from shardlens.request import Record, Send, Siblings
from shardlens.script import launch, launchers


class SharedStart:
    """It stands between a session and `send`, since each rank must send what came before it."""

    def __init__(self, send: Send, siblings: Siblings) -> None:
        self._send = send
        self._siblings = siblings
        self._sent: list[Record] | None = []

    def send(self, records: list[Record]) -> None:
        if self._sent is not None:
            self._sent += records
        self._send(records)

    def begin(self, session: Session) -> None:
        """Call when the rank has its variables and its seeds."""
        states, patches = _random_states(), Patches()
        for module in ("torch", "torch.random"):
            for name in ("initial_seed", "get_rng_state"):
                patches.wrap(f"{module}:{name}", _after_divergence)
        patches.wrap("random:getstate", _after_divergence)

        def fork() -> None:
            patches.undo()
            # Numbers that were drawn from the first rank's seed would have been others elsewhere.
            self._fork(session, is_safe=_random_states() == states)

        guard.on_divergence(fork, launchers.variables_of(session.request))

    def _fork(self, session: Session, is_safe: bool) -> None:
        session.writer.flush()
        sent, self._sent = self._sent or [], None
        if request := self._siblings.fork(is_safe):
            session.simulation.request = request
            launch.give_identity(request)
            self._send([("begin", sent[0][1] | {"rank": request.rank}), *sent[1:]])


def _after_divergence(original: Function) -> Any:
    guard.diverge()
    return original()


def _random_states() -> list[Any]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        states = [
            torch._C.TensorBase.tolist(torch.default_generator.get_state()),
            random.getstate(),
        ]
    if numpy := sys.modules.get("numpy"):
        _, key, *rest = numpy.random.get_state()
        states += [key.tobytes(), rest]
    return states
