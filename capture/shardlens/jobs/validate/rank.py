"""A rank's process: it runs the user's script, and then serves the coordinator."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from shardlens.jobs.validate import native, one_rank, randomness, reference
from shardlens.jobs.validate.channel import Channel
from shardlens.jobs.validate.claims import gpu_epsilon
from shardlens.jobs.validate.errors import Incomparable, Limit, first_line
from shardlens.jobs.validate.fx_graphs import RunOrder
from shardlens.jobs.validate.observer import Observer
from shardlens.jobs.validate.outline import Outline, Place
from shardlens.jobs.validate.places import Places
from shardlens.jobs.validate.processes import answer
from shardlens.jobs.validate.program import Devices, Party, Probe, Program
from shardlens.jobs.validate.roots import Roots
from shardlens.jobs.validate.runner import Runner
from shardlens.jobs.validate.sizes import Budget
from shardlens.jobs.validate.transfers import Transfer
from shardlens.jobs.validate.unsharding import Journal
from shardlens.patching.limit import SimulationLimit
from shardlens.record.session import Session
from shardlens.request import Request


class Role(NamedTuple):
    """How a process runs the script."""

    request: Request
    memory: int
    device: str = "cpu"
    """Takes the place of the script's GPUs."""
    shares_gpu: bool = False
    dropout: bool = False
    alone: bool = False
    """With its meshes rewritten to ones."""
    exported: bool = False
    order: RunOrder | None = None
    """Of the exported graph, after a pass."""


class Rank:
    """The coordinator calls the public methods, and those of the `Runner`, by name."""

    def __init__(self, role: Role, channel: Channel) -> None:
        self._role = role
        self._channel = channel
        self._places = Places()
        self._budget = Budget(role.memory, 1 if role.alone else role.request.world_size)
        self._observer = Observer(role.request.rank, self._communicate, self._budget)
        self._session = Session(role.request, self._places.add, self._observer, role.device)
        self._journal = Journal()
        self._roots = Roots(self._observer, self._session.recorder, self._journal)
        self._runner = Runner(role.request, role.device)
        self._graphs: list[Program] = []
        self._reference: reference.ReferenceRun | None = None
        self._context = -1

    def capture(self) -> tuple[Outline, Program]:
        role, session, observer = self._role, self._session, self._observer
        self._take_device()
        session.record_everything(see_values=False)
        patches = session.details
        for part in (observer, self._journal, self._roots):
            part.install(patches)
        randomness.draw_factories_in_full(patches)
        if not role.dropout:
            randomness.switch_dropout_off(patches, observer.lineage.outline)
        if role.alone:
            one_rank.shrink_meshes(patches)
        self._budget.watch_parameters()
        error = session.run_script()
        self._roots.end_step()
        return self._finish(error)

    def serve_until_received(self) -> list[torch.Tensor]:
        while True:
            kind, *content = self._channel.receive()
            if kind == "received":
                return content[0]
            name, arguments = content
            method = getattr(self, name, None) or getattr(self._runner, name)
            answer(self._channel, lambda: method(*arguments))  # noqa: B023

    def where(self) -> tuple[Place, dict[str, str]]:
        """The collective that this rank waits in."""
        self._session.writer.flush()
        return self._places.by_context()[self._context], self._places.texts()

    def reference_forward(
        self, root: int, source: str, calls: list[tuple[reference.Tensors, list[torch.Tensor]]]
    ) -> list[list[reference.Shown]]:
        """`source` is "module", "script_module" or "function". Members come when they change."""
        followed = list(self._roots.followed.values())[root]
        self._observer.start_again(0)
        self._role = self._role._replace(alone=True)
        with self._recording():
            module = followed.module
            if source == "module":
                module = reference.unshard(followed, self._journal)
            elif source == "function":
                name = self._role.request.options["reference"]
                module = reference.build_named(name, followed, list(calls[0][0]))
            lineage, sharded = self._observer.lineage, source == "script_module"
            run = self._reference = reference.ReferenceRun(module, followed, lineage, sharded)
            return [run.forward(index, *call, self._journal) for index, call in enumerate(calls)]

    def reference_backward(
        self, tangents: list[dict[int, torch.Tensor]]
    ) -> tuple[dict[str, reference.Shown], Outline, int]:
        """Returns the gradients, the reference's outline and the number of its graph."""
        assert self._reference
        with self._recording():
            gradients = self._reference.backward(tangents)
        self._graphs.append(self._observer.lineage.builder.program())
        return gradients, self._outline(), len(self._graphs) - 1

    def evaluate(self, graph: int, probes: list[int], noisy: bool) -> list[torch.Tensor]:
        """Executes a reference's graph."""
        kept = [Probe(0, probe) for probe in probes]
        devices = Devices(self._role.device)
        values = native.execute([self._graphs[graph]], [], kept, devices, noisy=noisy).values
        return [values[probe] for probe in kept]

    def _take_device(self) -> None:
        if self._role.device != "cpu":
            self._runner.take_gpu(self._session.simulation.patches, self._role.shares_gpu)

    def _finish(self, error: BaseException | None) -> tuple[Outline, Program]:
        self._session.finish(error)
        outline = self._outline()
        outline.facts = self._places.endings()
        outline.too_large = self._budget.exceeded
        self._graphs.append(self._observer.lineage.builder.program())
        return outline, self._graphs[0]

    def _outline(self) -> Outline:
        self._session.writer.flush()
        outline = self._observer.finish()
        outline.places, outline.texts = self._places.by_context(), self._places.texts()
        if self._role.device != "cpu":
            names = {step.name for step in outline.steps}
            outline.epsilon = max([outline.epsilon, *map(gpu_epsilon, names)])
        return outline

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        session = self._session
        session.simulation.steps.wanted = sys.maxsize
        session.recorder.paused -= 1
        try:
            with session.recorder:
                yield
        except (Limit, Incomparable):
            raise
        except SimulationLimit as limit:
            raise Incomparable(limit.message) from limit
        except Exception as error:
            raise Incomparable(f"it raises {type(error).__name__}: {first_line(error)}") from error
        finally:
            session.recorder.paused += 1

    def _communicate(self, transfer: Transfer, context: int) -> None:
        collective, sends, receives = transfer
        if len(collective.ranks) == 1:
            native.exchange(collective, [Party([sent.clone() for sent in sends], receives)])
            return
        if self._role.alone:
            if collective.kind == "barrier":
                return
            raise SimulationLimit(f"it communicates by itself ({collective.kind})")
        self._context = context
        wanted = [(tuple(tensor.shape), tensor.dtype) for tensor in receives]
        self._channel.send(("transfer", (collective, sends, wanted)))
        for tensor, value in zip(receives, self.serve_until_received(), strict=True):
            tensor.data.copy_(value)
