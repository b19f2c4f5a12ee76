"""Starts the user's script the way its launcher would."""

from __future__ import annotations

import contextlib
import importlib.util
import os
import random
import sys
from types import ModuleType

import torch

from shardlens.patching.limit import SimulationLimit
from shardlens.request import Request
from shardlens.script import launchers
from shardlens.script.user_code import UserCode


def prepare_rank(request: Request) -> None:
    """Gives this process the variables of a launcher, and a rank's identity."""
    launchers.set_environment(request)
    give_identity(request)


def give_identity(request: Request) -> None:
    os.environ.update(launchers.variables_of(request))
    _seed(request.rank)


class Restart(BaseException):
    """Has the script start again in the same process."""


def run_script(request: Request, code: UserCode) -> None:
    """Runs the script or module as `__main__`. Whatever it raises comes through."""
    code.intercept_imports()
    script = request.script and os.path.realpath(request.script)
    sys.path.insert(0, os.path.dirname(script) if script else os.getcwd())
    # The worker's own __main__ must stay alive: its code is further up this stack.
    sys.modules["__shardlens_main__"] = sys.modules["__main__"]
    while True:
        with contextlib.suppress(Restart):
            return _run_main(request, code)


def _run_main(request: Request, code: UserCode) -> None:
    main = ModuleType("__main__")
    if request.script:
        filename = request.script
    else:
        # The packages that are imported on the way may read their arguments.
        sys.argv = ["-m", *request.args]
        filename = _locate_module(request.module or "", main, code)
    main.__file__ = filename
    sys.argv = [filename, *request.args]
    sys.modules["__main__"] = main
    exec(code.compile(filename), vars(main))


def _seed(rank: int) -> None:
    """Unseeded processes differ from each other, but a fork clones the random state."""
    seed = 0x5EED0000 + rank
    torch.default_generator.manual_seed(seed)
    random.seed(seed)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed(seed)


def _locate_module(name: str, main: ModuleType, code: UserCode) -> str:
    package = importlib.util.find_spec(name.partition(".")[0])
    for folder in (package and package.submodule_search_locations) or ():
        code.add_root(folder)
    spec = package and importlib.util.find_spec(name)
    if spec and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(f"{name}.__main__")
    if not spec or not spec.origin:
        raise SimulationLimit(
            f"there is no module `{name}` to run in {sys.executable}",
            "check `module` and `cwd` in the configuration, or name another interpreter",
        )
    main.__spec__, main.__package__, main.__loader__ = spec, spec.parent, spec.loader
    return spec.origin
