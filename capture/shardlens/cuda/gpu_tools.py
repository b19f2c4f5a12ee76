"""Stands in for what a host with GPUs has beside torch: `nvidia-smi` and the run-time compiler."""

from __future__ import annotations

import inspect
import shlex
import shutil
import subprocess
from typing import Any

from shardlens.cuda.triton_kernels import Launch
from shardlens.patching.patches import Function, Patches
from shardlens.request import Request
from shardlens.tensors.operators import tensors_in

_SMI = "nvidia-smi"


def install_gpu_tools(patches: Patches, request: Request, launch: Launch) -> None:
    signature = inspect.signature(subprocess.Popen.__init__)

    def start(original: Function, /, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        command = call.arguments["args"]
        words = command.split() if isinstance(command, str) else command
        asks_smi = isinstance(words, list | tuple) and [*words[:1]] == [_SMI]
        if asks_smi and not shutil.which(_SMI):
            call.arguments["args"] = _print_instead(
                command, request.local_world_size, request.gpu_name
            )
        original(*call.args, **call.kwargs)

    def compile_kernel(_: Function, /, kernel_source: str, kernel_name: str, **__: Any) -> _Kernel:
        return _Kernel(kernel_name, launch)

    patches.wrap("subprocess:Popen.__init__", start)
    patches.wrap("torch.cuda:_compile_kernel", compile_kernel)


def _print_instead(command: Any, gpus: int, name: str) -> Any:
    """A line for each GPU. Numbers that a query asks for are the GPU's index."""
    own, bar, rest = command.partition("|") if isinstance(command, str) else ("", "", "")
    words = own.split() or list(map(str, command))
    fields = next((w.partition("=")[2] for w in words if w.startswith("--query-gpu=")), None)
    lines = [f"GPU {index}: {name}" for index in range(gpus)]
    if fields:
        rows = ([name if f == "name" else str(i) for f in fields.split(",")] for i in range(gpus))
        lines = [fields] * ("noheader" not in " ".join(words)) + list(map(", ".join, rows))
    printing = ["printf", r"%s\n", *lines]
    if own.strip() == _SMI and not bar:
        return "true"  # It may be started without a shell.
    return shlex.join(printing) + bar + rest if own else printing


class _Kernel:
    """Its source is not read, so it is taken to write all of its tensors."""

    def __init__(self, name: str, launch: Launch) -> None:
        self._name = name
        self._launch = launch

    def __call__(
        self, grid: Any = None, block: Any = None, args: Any = (), *_: Any, **__: Any
    ) -> None:
        tensors = tensors_in(args)
        self._launch(f"cuda.{self._name}", tensors, list(range(len(tensors))))

    def set_shared_memory_config(self, size: int) -> None:
        pass
