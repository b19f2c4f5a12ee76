"""Lets the first rank run a script's imports for all, and go on as each rank where they diverge."""

from __future__ import annotations

import pickle
import random
import sys
from collections.abc import Callable
from traceback import walk_stack
from typing import Any

import torch

from shardlens import guard
from shardlens.patching.patches import Function
from shardlens.patching.table.jobs import RANDOM_STATES
from shardlens.record.session import Session
from shardlens.request import Request, Siblings
from shardlens.script import launch, launchers

# When they are imported, they draw a key for their pipes, or a name for their requests.
_NAME_THEMSELVES = {"multiprocess", "transformers"}


class SharedStart:
    """Where the ranks part, `on_parting` gets a fork's own request, and in the first rank None."""

    def __init__(self, siblings: Siblings, on_parting: Callable[[Request | None], None]) -> None:
        self._siblings = siblings
        self._on_parting = on_parting
        self._unseeded: list[tuple[random.Random, Any]] = []

    def begin(self, session: Session) -> None:
        """Call when the rank has its variables and its seeds."""
        states, patches = _random_states(), session.simulation.patches
        for target in RANDOM_STATES.each_target():
            patches.wrap(target.name, _after_divergence)
        for name in ("os:urandom", "random:_urandom"):
            patches.wrap(name, _take_entropy)
        patches.wrap("random:Random.seed", self._seed)

        def fork() -> None:
            # Numbers that were drawn from the first rank's seed would have been others elsewhere.
            is_unused = all(random.Random.getstate(each) == was for each, was in self._unseeded)
            self._fork(session, is_safe=is_unused and _random_states() == states)

        guard.on_divergence(fork, launchers.variables_of(session.request))

    def _seed(self, original: Function, generator: Any, /, a: Any = None, version: int = 2) -> None:
        """Libraries keep unseeded generators for later, which each fork can seed again."""
        original(generator, a, version)
        if a is None and guard.may_diverge():
            self._unseeded.append((generator, random.Random.getstate(generator)))

    def _fork(self, session: Session, is_safe: bool) -> None:
        session.writer.flush()
        if request := self._siblings.fork(is_safe):
            session.simulation.request = request
            launch.give_identity(request)
            for generator, _ in self._unseeded:
                random.Random.seed(generator)
        self._on_parting(request)


def _after_divergence(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    guard.diverge()
    return original(*args, **kwargs)


def _take_entropy(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if guard.may_diverge() and _asking_package() not in _NAME_THEMSELVES:
        guard.diverge()
    return original(*args, **kwargs)


def _asking_package() -> str:
    names = (str(frame.f_globals.get("__name__")) for frame, _ in walk_stack(sys._getframe()))
    packages = (name.partition(".")[0] for name in names)
    return next((p for p in packages if p != "shardlens" and p not in sys.stdlib_module_names), "")


def _random_states() -> list[Any]:
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        of_torch = torch._C.TensorBase.tolist(torch.default_generator.get_state())
    numpy = sys.modules.get("numpy")
    of_numpy = numpy and pickle.dumps(numpy.random.get_state(legacy=False))
    return [of_torch, random.getstate(), of_numpy]
