"""One run of the user's script on the simulated cluster, under the recorder."""

from __future__ import annotations

import builtins
import functools
import signal
import sys
import traceback
from collections.abc import Callable
from types import FrameType

import torch
from torch.compiler import is_dynamo_compiling

from shardlens import guard
from shardlens.cuda.gpu_tools import install_gpu_tools
from shardlens.cuda.triton_kernels import skip_triton_kernels
from shardlens.libraries import safetensors
from shardlens.libraries.distributed_checkpoint import Checkpoints, follow_saves
from shardlens.libraries.pipelining import install_pipelining
from shardlens.libraries.sharded_optimizers import install_sharded_optimizers
from shardlens.libraries.substitutes.finder import install_substitutes
from shardlens.libraries.weight_files import install_weight_files
from shardlens.patching import resolution
from shardlens.patching.callers import WORKER_FOLDER
from shardlens.patching.dynamo_frames import hide_from_dynamo, never_compile, renew_rules
from shardlens.patching.limit import SimulationLimit
from shardlens.patching.patches import Patches
from shardlens.record import data_facts, escapes, estimate_facts, machinery, set_up_facts
from shardlens.record.boundaries import Boundaries
from shardlens.record.data_parallel import follow_ddp
from shardlens.record.endings import Endings
from shardlens.record.flat_parameters import follow_flat_parameters
from shardlens.record.local_ops import Observer
from shardlens.record.opaque import Opaque
from shardlens.record.optimizer_facts import follow_optimizers
from shardlens.record.parallel_schedules import follow_pipelines, follow_ring_attention
from shardlens.record.probes import Probes
from shardlens.record.reach import Reach
from shardlens.record.recorder import Recorder
from shardlens.record.simulation import Simulation
from shardlens.record.ties import Ties
from shardlens.record.traced_graphs import follow_traced_graphs
from shardlens.record.training import Training
from shardlens.record.writer import Writer
from shardlens.request import Request, Send
from shardlens.script.compiler import stay_eager
from shardlens.script.instrument import DIVERGE
from shardlens.script.instrumenter import Instrumenter
from shardlens.script.launch import prepare_rank, run_script
from shardlens.script.loops import control_loops


class Session:
    """On its own it runs the script as it is written; `record_everything` adds the details.

    Those patch parts of torch that tracers know by identity, which is why they are a choice.
    """

    def __init__(
        self, request: Request, send: Send, observer: Observer | None = None, device: str = "cpu"
    ) -> None:
        self.request = request
        self.writer = Writer(send)
        begin = {"rank": request.rank, "world_size": request.world_size}
        self.writer.write("begin", begin | {"torch": str(torch.__version__)})
        self.simulation = Simulation(request, device)
        self.recorder = Recorder(self.simulation, self.writer, observer)
        self.training = Training(self.recorder)
        self.endings = Endings(self.recorder)
        self.details = Patches()
        """What `record_everything` patched; undo it before tracing the script's model."""
        self.on_imported: Callable[[], None] | None = None
        """Called after the main script's last top-level import."""
        self._pytree: set_up_facts.PytreeRegistrations | None = None
        self._reach: Reach | None = None
        self.simulation.code.on_load = self._announce
        hide_from_dynamo(self.simulation.patches, WORKER_FOLDER)
        never_compile(Recorder.__torch_dispatch__.__code__)
        for function in guard.UNTRACEABLE:
            torch.compiler.assume_constant_result(function)
        self.training.follow_steps(self.simulation.patches)
        escapes.follow_storages(self.simulation.patches, self.recorder)
        self._simulate_the_rest(has_real_numbers=observer is not None)

    def record_everything(self, see_values: bool = True) -> None:
        recorder, details = self.recorder, self.details
        if self.request.job == "record":
            stay_eager(details, functools.partial(estimate_facts.mark_as_compiled, recorder))
            estimate_facts.follow_lifetimes(details, recorder)
            self.training.warm_up_where_needed()
        else:
            stay_eager(details, lambda function: function)
        self.training.follow_modules(details)
        Boundaries(recorder).install(details)
        machinery.follow_set_up(details, recorder)
        machinery.follow_meshes(details, recorder)
        escapes.follow_reads(details, recorder)
        follow_pipelines(details, recorder)
        follow_ring_attention(details, recorder)
        follow_ddp(details, recorder)
        follow_traced_graphs(details, recorder)
        machinery.follow_fsdp(details, recorder)
        follow_flat_parameters(details, recorder)
        machinery.follow_regions(details, recorder)
        set_up_facts.follow_plans(details, recorder)
        follow_optimizers(details, recorder, self.training)
        Ties(recorder).install(details)
        data_facts.follow_loaders(details, recorder)
        data_facts.follow_losses(details, recorder)
        data_facts.follow_lone_saves(details, recorder)
        self._pytree = set_up_facts.PytreeRegistrations(details, recorder)
        self.instrument(see_values)

    def instrument(self, see_values: bool) -> None:
        """Has the user's code leave loops in time and, with `see_values`, report its tensors."""
        recorder, lasting = self.recorder, self.simulation.patches
        instrumenter = self.simulation.code.instrumenter = Instrumenter(see_values)
        lasting.set_own(builtins, DIVERGE, self._diverge)
        Probes(recorder, self.training, instrumenter.sites).install(lasting)
        # A validation does not rely on the list of the clocks' names.
        instrumenter.diverge_at_once = recorder.observer is not None
        if see_values or recorder.observer:
            self._reach = Reach(lasting, recorder, instrumenter)

        def leave_loop(site: int, iterations: int, length: int) -> None:
            self.endings.note_shortcut(instrumenter.bound_late)
            place = instrumenter.sites[site]
            if self.simulation.code.path_of(place.path):
                frame = recorder.stacks.frame(recorder.stacks.range(*place[:5]), "")
            else:
                frame = recorder.stacks.current(sys._getframe())
            self.writer.fact("loop_left", frame=frame, iterations=iterations, length=length)
            if self._reach:
                self._reach.leave_loop(site)

        control_loops(lasting, self.simulation.steps, leave_loop, recorder.contexts.end_training)

    def has_run(self, path: str, line: int) -> bool:
        """Whether the user's function with its `def` at this line has been called."""
        return self._reach is None or self._reach.has_reached(path, line)

    def run_script(self, on_start: Callable[[Session], None] | None = None) -> BaseException | None:
        """Returns what ended the script, if it did not just end, or a limit that it caught."""
        signal.signal(signal.SIGALRM, self._time_out)
        self.recorder.stacks.outermost = sys._getframe()
        renew_rules()
        SimulationLimit.met.clear()
        try:
            prepare_rank(self.request)
            if on_start:
                on_start(self)
            with self.recorder:
                run_script(self.request, self.simulation.code)
        except BaseException as error:
            return self._first_limit(error) or error
        finally:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            self.recorder.paused += 1
        return self._first_limit(None)

    def finish(self, error: BaseException | None) -> None:
        """Ends the trace."""
        guard.diverge()
        self.recorder.modules.name_the_rest()
        if self._pytree and error is None:
            self._pytree.report()
        if self._reach and error is None:
            self._reach.report()
        if self.request.job == "record":
            estimate_facts.report_cuda_settings(self.recorder)
        for loss in resolution.losses():
            self.writer.fact("degraded", **loss.fields())
        self.writer.write("end", self.endings.describe(error))
        self.writer.flush()
        self.simulation.peers.close()
        sys.stdout.flush()

    def _first_limit(self, error: BaseException | None) -> SimulationLimit | None:
        """If a library has caught it, the error that followed has the user's line."""
        if not SimulationLimit.met:
            return None
        limit = SimulationLimit.met[0]
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(limit.__traceback__))
        if error and not any(map(self.simulation.code.path_of, files)):
            return limit.with_traceback(error.__traceback__)
        return limit

    def _announce(self, path: str) -> None:
        """Sends a file before it runs, so that even an early crash can be shown at its line."""
        self.recorder.stacks.file(path)
        if not self.writer.ops:
            self.writer.flush()

    def _simulate_the_rest(self, has_real_numbers: bool) -> None:
        """What needs both the cluster and the recorder."""
        simulation, opaque = self.simulation, Opaque(self.recorder)
        patches = simulation.patches
        self.recorder.communication.install(patches)
        self.recorder.run_higher_order = opaque.run_higher_order
        skip_triton_kernels(patches, opaque.launch)
        install_gpu_tools(patches, self.request, opaque.launch)
        install_pipelining(patches, simulation.devices, simulation.steps)
        safetensors.place_tensors(patches, simulation.devices)
        install_substitutes(
            patches, self._report_substitute, has_gpu=not simulation.devices.is_simulated
        )
        objects = simulation.objects
        objects.is_live, objects.record = self.recorder.is_live, opaque.exchange
        objects.is_shape_only = self.recorder.values.is_shape_only
        objects.install(patches)
        if not has_real_numbers:
            install_weight_files(patches, simulation.arena)
            safetensors.leave_out_numbers(patches, simulation.arena)
            is_mirrored = len(simulation.peers.running) < self.request.world_size
            install_sharded_optimizers(patches, objects, is_mirrored)
            values = self.recorder.values
            Checkpoints(
                objects, opaque.make_up, lambda t: values.of(t).storage.made_up, is_mirrored
            ).install(patches)
        follow_saves(patches, functools.partial(data_facts.report_checkpoint, self.recorder))

    def _report_substitute(self, package: str) -> None:
        frame = self.recorder.stacks.current(sys._getframe())
        self.writer.fact("substitute", frame=frame, package=package)

    def _time_out(self, _: int, frame: FrameType | None) -> None:
        raise SimulationLimit(
            f"the script was still running here after {self.request.timeout:g} s",
            "raise the target's `timeout`, or pass arguments that make the script do less",
        )

    def _diverge(self, after_imports: bool) -> None:
        """What follows the script's imports may open, start or draw what forks must not share."""
        if is_dynamo_compiling():
            return
        if not after_imports:
            guard.diverge()
        elif sys._getframe(1).f_globals.get("__name__") == "__main__":
            guard.diverge()
            if self.on_imported:
                self.on_imported()
