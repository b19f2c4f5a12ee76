"""Real values for an exported graph's inputs, and what eager PyTorch makes of the same ones."""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch._functorch._aot_autograd import descriptors as aot
from torch.distributed.tensor import DTensor, Replicate

from shardlens.jobs.export.paths import JointGraph
from shardlens.jobs.export.signature import Port, Signature
from shardlens.jobs.export.subject import Subject
from shardlens.jobs.validate.errors import Incomparable
from shardlens.jobs.validate.recording.shards import local_of
from shardlens.jobs.validate.references.modules import users_code


class Expected(NamedTuple):
    name: str
    gradient: bool
    positions: list[int]
    """Among the graph's results. A tied parameter's gradient is the sum of several."""
    value: torch.Tensor


class EagerRun:
    """Calls the model again, and differentiates it along random tangents."""

    def __init__(self, joint: JointGraph, subject: Subject) -> None:
        placeholders = joint.module.graph.find_nodes(op="placeholder")
        tangents = [n for n in placeholders if _is(n.meta["desc"], aot.TangentAOTInput)]
        self._signature = Signature(subject)
        self._tangents: dict[Any, torch.Tensor] = {}
        # Copied before the call, which may change buffers.
        self.inputs = {n.name: self._input(n) for n in placeholders if n not in tangents}
        with subject.surroundings.restored(), users_code():
            result = subject.module(*subject.args, **subject.kwargs)
        self._signature = Signature(dataclasses.replace(subject, result=result))
        self.inputs |= {node.name: self._input(node) for node in tangents}
        self.expected = self._expect(joint)

    def _input(self, node: torch.fx.Node) -> Any:
        value, example = self._value(node.meta["desc"]), node.meta.get("val")
        if not isinstance(example, torch.Tensor):
            if isinstance(example, torch.SymInt):
                raise Incomparable("it has sizes that are marked dynamic")
            return value
        if not isinstance(value, torch.Tensor):
            raise Incomparable(f"nothing in the script stands for its input `{node.name}`")
        value = local_of(value).detach()
        if not all(type(size) is int for size in example.shape):
            raise Incomparable("it has sizes that are marked dynamic")
        if value.stride() == example.stride() and not _is(node.meta["desc"], aot.BufferAOTInput):
            return value
        return value.new_empty_strided(value.shape, example.stride()).copy_(value)

    def _value(self, descriptor: Any) -> Any:
        if isinstance(descriptor, aot.SubclassGetAttrAOTInput):
            base = self._value(descriptor.base)
            return getattr(base, descriptor.attr, base)
        if not isinstance(descriptor, aot.TangentAOTInput):
            return self._signature.port(descriptor).tensor
        if descriptor.output not in self._tangents:
            output = self._signature.port(descriptor.output).tensor
            if output is None:
                raise Incomparable("it takes the gradient of a value that is no output")
            self._tangents[descriptor.output] = _tangent_for(output, len(self._tangents))
        return self._tangents[descriptor.output]

    def _expect(self, joint: JointGraph) -> list[Expected]:
        output = joint.module.graph.output_node()
        ports: dict[tuple[bool, int], Port] = {}
        positions = defaultdict(list)
        for position, (node, descriptor) in enumerate(
            zip(output.args[0], output.meta["desc"], strict=True)
        ):
            if node is not None and isinstance(node.meta.get("val"), torch.Tensor):
                port = self._signature.port(descriptor)
                if isinstance(port.tensor, torch.Tensor):
                    key = (port.role == "gradient", id(port.tensor))
                    ports.setdefault(key, port)
                    positions[key].append(position)
        leaves = [port.tensor for (gradient, _), port in ports.items() if gradient]
        outputs = [self._signature.port(descriptor).tensor for descriptor in self._tangents]
        tangents = list(self._tangents.values())
        with users_code():
            found = iter(
                leaves and torch.autograd.grad(outputs, leaves, tangents, allow_unused=True)
            )
        expected = []
        for key, port in ports.items():
            gradient = key[0]
            if (value := next(found) if gradient else port.tensor) is not None:
                places = positions[key] if gradient else positions[key][:1]
                expected.append(Expected(port.name, gradient, places, value))
        return expected


def _is(descriptor: Any, kind: type) -> bool:
    while hasattr(descriptor, "base"):
        descriptor = descriptor.base
    return isinstance(descriptor, kind)


def _tangent_for(output: torch.Tensor, seed: int) -> torch.Tensor:
    """AOT takes the gradient of a partial value to be replicated."""
    local = local_of(output)
    tangent = torch.randn(local.shape, generator=torch.Generator().manual_seed(seed)).to(local)
    if not isinstance(output, DTensor):
        return tangent
    placements = [Replicate() if p.is_partial() else p for p in output.placements]
    return DTensor.from_local(
        tangent, output.device_mesh, placements, shape=output.shape, stride=output.stride()
    )
