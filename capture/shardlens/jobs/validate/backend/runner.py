"""Executes programs in a rank's process, where the user's own operators are registered."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch

from shardlens.jobs.validate.backend import native
from shardlens.jobs.validate.backend.process_groups import ProcessGroups, Store
from shardlens.jobs.validate.backend.program import Check, Collective, Devices, Program
from shardlens.jobs.validate.errors import Incomparable, Limit, first_line
from shardlens.patching.patches import Function, Patches
from shardlens.request import Request


class Runner:
    """On a GPU, all of a program runs there, also what the script computed on the CPU."""

    def __init__(self, request: Request, device: str) -> None:
        self._request = request
        self._device = device
        self._devices = Devices(device, device)
        self._groups: ProcessGroups | None = None

    def take_gpu(self, patches: Patches, shared: bool) -> None:
        """Whichever GPU the script selects, it gets this rank's."""
        if not torch.cuda.is_available():
            build = (
                "this torch is built without CUDA" if not torch.version.cuda else "none is found"
            )
            raise Limit(f"`--device cuda` needs a GPU, and {build}", "use `--device cpu`")
        if shared:
            # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            os.environ["NCCL_HOSTID"] = f"shardlens-{self._request.rank}"
        # The observer follows one thread.
        torch.autograd.set_multithreading_enabled(False)
        torch.cuda.init()
        torch.cuda.set_device(self._device)

        def stay(original: Function, /, *_: Any, **__: Any) -> None:
            original(self._device)

        patches.wrap("torch.cuda:set_device", stay)
        patches.wrap("torch.accelerator:set_device_index", stay)
        patches.wrap("torch.accelerator:set_device_idx", stay)

    def connect(self, backend: str, store: Store, collectives: list[Collective]) -> None:
        """Joins the groups that `collectives`, which all ranks list in one order, need."""
        request = self._request
        if self._groups is None:
            rank, timeout = request.rank, request.timeout
            self._groups = ProcessGroups(backend, store, rank, self._device, timeout)
        self._groups.join(collectives)

    def execute(
        self,
        programs: list[Program],
        checks: list[Check],
        kept: list[int],
        mode: str,
        is_reference: bool,
        with_groups: bool = False,
    ) -> native.Executed:
        """A reference runs where it was recorded. `mode` is that of the server's `Execution`."""
        devices = Devices(self._device) if is_reference else self._devices

        def run(own: list[Program]) -> native.Executed:
            executed = native.execute(own, checks, kept, devices, with_groups, mode == "disturbed")
            if self._groups:
                self._groups.finish()
            return executed

        try:
            return self._replay(run, programs) if mode == "cuda_graph" else run(programs)
        except torch.OutOfMemoryError as error:
            way_out = "select a smaller model with `validate-args`"
            raise Limit(f"the GPU ran out of memory: {first_line(error)}", way_out) from error

    def measure(self, checks: list[Check], values: dict[int, torch.Tensor]) -> list[Any]:
        values = {probe: value.to(device=self._device) for probe, value in values.items()}
        return native.measure(checks, values, self._devices)

    def _replay(
        self, run: Callable[[list[Program]], native.Executed], programs: list[Program]
    ) -> native.Executed:
        programs = list(map(self._with_constants_on_the_gpu, programs))
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        # Libraries set up their handles for a stream on first use, which a capture forbids.
        with torch.cuda.stream(stream):
            run(programs)
        try:
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                executed = run(programs)
        except RuntimeError as error:
            raise Incomparable(first_line(error.__context__ or error)) from error
        # The second replay would show state that the first one left behind.
        graph.replay()
        graph.replay()
        torch.cuda.synchronize()
        return executed

    def _with_constants_on_the_gpu(self, program: Program) -> Program:
        storages = [
            storage._replace(data=storage.data.to(device=self._device))
            if storage.data is not None
            else storage
            for storage in program.storages
        ]
        return program._replace(storages=storages)
