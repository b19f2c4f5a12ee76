"""Imports torch and the jobs, once for all runs, or says why this interpreter will not do."""

from __future__ import annotations

import gc
import os
import re
import sys
import traceback

OLDEST_TORCH = (2, 10)
_OTHER_INTERPRETER = "name the interpreter that you train with, with --python or the `python` key"


class Unusable(Exception):
    def __init__(self, message: str, help: str) -> None:
        super().__init__(message)
        self.message = message
        self.help = help


def warm_up() -> str:
    """Returns torch's version. Raises `Unusable`. The guard must be prepared."""
    # As torchrun does. It also means that no thread pool is lost in a fork.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    # Asking the driver whether there is a GPU would leave CUDA unusable in every fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    sys.dont_write_bytecode = False  # The guard keeps it in shardlens's own folder.
    # The imports make a million objects that all stay, and a run need not look at them again.
    gc.disable()
    version = _import_torch()
    try:
        from shardlens.worker.warm.preparation import prepare

        prepare()
    except Exception as error:
        traceback.print_exc()
        raise Unusable(
            f"shardlens cannot work with torch {version} in {sys.executable}: {_describe(error)}",
            "use a release of torch from 2.10 to 2.16, or a newer shardlens",
        ) from error
    gc.freeze()
    # A full collection walks the whole model and its trace, and finds little.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    gc.enable()
    return version


def _import_torch() -> str:
    install = f"`{sys.executable} -m pip install --upgrade torch`"
    try:
        import torch
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "torch":
            message = f"torch is not installed in {sys.executable}"
            raise Unusable(message, f"{_OTHER_INTERPRETER}, or run {install}") from error
        raise Unusable(
            f"`import torch` fails in {sys.executable}: {_describe(error)}",
            f"mend that installation, or {_OTHER_INTERPRETER}",
        ) from error
    version = str(getattr(torch, "__version__", "of unknown version"))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST_TORCH:
        raise Unusable(
            f"{sys.executable} has torch {version}, but shardlens needs 2.10 or newer",
            f"run {install}, or name another interpreter with --python or the `python` key",
        )
    if not torch.distributed.is_available():
        raise Unusable(
            f"torch {version} in {sys.executable} was built without torch.distributed",
            "install a build that has it, as the official ones do",
        )
    return version


def _describe(error: Exception) -> str:
    return f"{type(error).__name__}: {error}"
