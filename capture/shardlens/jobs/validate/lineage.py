"""Keeps the list of a rank's steps, and which of them made each value."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Hashable, Sequence

import torch

from shardlens.jobs.validate.builder import ProgramBuilder
from shardlens.jobs.validate.channel import bytes_of
from shardlens.jobs.validate.outline import Claim, Held, Outline, Step
from shardlens.jobs.validate.spreads import Spreads, embedding_mask, local_of
from shardlens.tensors.operators import Operator

PICK = "pick"
"""The step that takes one of the views which `split` or `unbind` returned."""

_COARSEST_EPSILON = torch.finfo(torch.bfloat16).eps
_MASKED_FILL = Operator(torch.ops.aten.masked_fill.Scalar)


class Lineage:
    def __init__(self, rank: int) -> None:
        self.builder = ProgramBuilder(rank)
        self.outline = Outline(rank)
        self.spreads = Spreads()
        self.parallelizing: Callable[[], bool] = lambda: False
        self._producers: dict[int, int] = {}
        self._writers: dict[int, int] = {}
        self._choices: dict[int, int] = {}
        self._snapshots: dict[tuple[int, int, Hashable], Held] = {}
        self._dtypes: set[torch.dtype] = set()

    def view(self, tensor: torch.Tensor) -> int:
        return self.builder.view(local_of(tensor))

    def storage(self, view: int) -> int:
        return self.builder.views[view].storage

    def hold(self, tensor: torch.Tensor, origins: tuple[int, ...] = ()) -> Held:
        """Probes a tensor as it is now."""
        local = local_of(tensor)
        view = shown = self.builder.view(local)
        if (mask := embedding_mask(tensor)) is not None:
            with torch._C._DisableTorchDispatch(), torch.no_grad():
                same = mask.numel() == local.numel()
                mask = mask.view(local.shape) if same else mask.unsqueeze(-1)
                masked, _ = self.builder.run(_MASKED_FILL, (local, mask, 0), {}, False)
            shown = self.builder.view(masked)
        self._note_precision(local)
        probe = self.builder.probe(shown)
        return Held(probe, view, tuple(local.shape), self.spreads.of(tensor), origins)

    def snapshot(self, tensor: torch.Tensor) -> Held:
        """Like `hold`, but an unchanged tensor gives the same `Held` again."""
        view = self.view(tensor)
        written = self.builder.written_at.get(self.storage(view), 0)
        key = (view, written, self.spreads.of(tensor))
        if key not in self._snapshots:
            self._snapshots[key] = self.hold(tensor, self._origins(view))
        return self._snapshots[key]

    def witness(self, tensor: torch.Tensor, context: int) -> Held:
        """A snapshot whose norm is kept, to tell whether the backend reproduces this run."""
        held = self.snapshot(tensor)
        if embedding_mask(tensor) is None:
            self.outline.norms[held.probe] = (norm_of(local_of(tensor)), context)
        return held

    def add_step(
        self,
        name: str,
        kind: str,
        context: int,
        inputs: Sequence[int],
        outputs: Sequence[torch.Tensor],
        written: Sequence[torch.Tensor] = (),
        signature: Hashable = None,
        claim: Claim | None = None,
    ) -> int:
        """`inputs` are views. `outputs` include what was `written` in place."""
        digest = 0
        for view in inputs:
            if view in self._choices:
                self._pick(view, context)
            data = self.builder.storages[self.storage(view)].data
            if data is not None and self.storage(view) not in self._writers:
                digest = zlib.crc32(bytes_of(data), digest)
        if kind == "random":
            for tensor in outputs:
                digest = zlib.crc32(bytes_of(local_of(tensor)), digest)
        parents = tuple({origin for view in inputs for origin in self._origins(view)})
        index = len(self.outline.steps)
        held = [self.hold(tensor, (index,)) for tensor in outputs]
        fields = (tuple(inputs), parents, held, signature, digest, claim, self.parallelizing())
        self.outline.steps.append(Step(name, kind, context, *fields))
        for output in held:
            self._producers[output.view] = index
            self._writers.setdefault(self.storage(output.view), index)
        for tensor in written:
            self._writers[self.storage(self.view(tensor))] = index
        return index

    def offer_choice(self, step: int) -> None:
        """Which of the step's views a rank goes on with may depend on the rank."""
        for position, output in enumerate(self.outline.steps[step].outputs):
            self._choices[output.view] = position

    def _pick(self, view: int, context: int) -> None:
        index, parents = len(self.outline.steps), self._origins(view)
        shape = self.builder.views[view].sizes
        held = Held(self.builder.probe(view), view, shape, None, (index,))
        position = self._choices.pop(view)
        self.outline.steps.append(
            Step(PICK, "view", context, (view,), parents, [held], position, 0, None)
        )
        self._producers[view] = index

    def _origins(self, view: int) -> tuple[int, ...]:
        producer = self._producers.get(view, -1)
        writer = self._writers.get(self.storage(view), -1)
        return tuple(step for step in (producer, writer) if step >= max(producer, 0))

    def _note_precision(self, local: torch.Tensor) -> None:
        outline = self.outline
        outline.terms = max(outline.terms, local.numel())
        if local.dtype not in self._dtypes:
            self._dtypes.add(local.dtype)
            if local.is_floating_point():
                epsilon = min(torch.finfo(local.dtype).eps, _COARSEST_EPSILON)
                outline.epsilon = max(outline.epsilon, epsilon)


def norm_of(tensor: torch.Tensor) -> float:
    with torch._C._DisableTorchDispatch(), torch.no_grad():
        wide = tensor.abs() if tensor.is_complex() else tensor
        return float(wide.double().nan_to_num(0, 0, 0).norm())
