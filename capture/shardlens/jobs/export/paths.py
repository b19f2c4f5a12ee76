"""The ways in which PyTorch makes one FX graph of a model's forward and backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx, nn
from torch._dynamo.functional_export import dynamo_graph_capture_for_export
from torch._functorch import partitioners
from torch._functorch._aot_autograd import descriptors
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from shardlens.jobs.export import pytrees
from shardlens.jobs.export.checkpoints import tagging_checkpoints
from shardlens.jobs.export.failures import ExportFailure
from shardlens.jobs.export.fakes import dynamic_shapes_of, fake_inputs
from shardlens.jobs.export.node_writer import stamp_of
from shardlens.jobs.export.places import Places
from shardlens.jobs.export.signature import Signature
from shardlens.jobs.export.stamps import Marks, stamping
from shardlens.jobs.export.subject import Subject, leaves_of
from shardlens.patching import resolution
from shardlens.patching.patches import Patches
from shardlens.patching.table.jobs import DYNAMO_UNDER_A_MODE, READING_EXPORTS
from shardlens.tensors.operators import tensors_in

DEFAULT_PATHS = ("dynamo", "aot")


@dataclass
class JointGraph:
    path: str
    module: fx.GraphModule
    """Its placeholders and its output have AOT's descriptors, as `meta["desc"]`."""
    marks: Marks
    mode: FakeTensorMode

    @property
    def forward_outputs(self) -> int:
        """How many outputs come before the gradients. An input without one has no descriptor."""
        described = self.module.graph.output_node().meta["desc"]
        is_backward = [each is None or _is_gradient(each) for each in described]
        return [*is_backward, True].index(True)

    @property
    def gradients(self) -> list[Any]:
        """The descriptors of the gradients that it computes."""
        output = self.module.graph.output_node()
        results = zip(output.args[0], output.meta["desc"], strict=True)
        return [each for node, each in results if node is not None and _is_gradient(each)]

    @property
    def has_backward(self) -> bool:
        return bool(self.gradients)

    @property
    def has_sizes_from_data(self) -> bool:
        examples = tensors_in([node.meta.get("val") for node in self.module.graph.nodes])
        return any(free_unbacked_symbols(example.shape) for example in examples)

    @property
    def is_checkpointed(self) -> bool:
        """Whether nodes are tagged for the partitioner to run again."""
        return any(map(partitioners.must_recompute, self.module.graph.nodes))


def export_joint(subject: Subject, path: str, places: Places) -> JointGraph:
    """Raises what torch raises, or `ExportFailure`. Either way it leaves torch as it found it.

    `path` is "dynamo", "aot" or "strict". No dispatch mode may be active. The graph may lack a
    backward.
    """
    if path not in _FIRST_STEPS:
        raise ExportFailure(f"there is no capture path `{path}`", f"use one of {[*_FIRST_STEPS]}")
    resolution.require(DYNAMO_UNDER_A_MODE)
    resolution.require(READING_EXPORTS)
    with (
        _fresh_dynamo(),
        _uncompiled(subject.module),
        subject.surroundings.restored(),
        pytrees.containers_of((subject.args, subject.kwargs, subject.result)),
        tagging_checkpoints() if path == "aot" else contextlib.nullcontext(),
        contextlib.ExitStack() as stack,
    ):
        with places.following_dynamo():
            module = _FIRST_STEPS[path](subject)
        if path == "strict" and _builds_dtensors(module):
            stack.enter_context(pytrees.spec_as_constant())
        mode, args, kwargs = fake_inputs(subject)
        with torch._guards.tracing(torch._guards.TracingContext(mode)), stamping(places) as marked:
            exported = aot_export_joint_with_descriptors(
                stack, module, args, kwargs, ignore_shape_env=True
            )
    graph = exported.graph_module
    _refuse_hidden_writes(graph)
    joint = JointGraph(path, graph, marked, mode)
    if joint.has_backward:
        _check_gradients(joint, subject)
    return joint


def partition(joint: JointGraph, to_run: bool = True) -> tuple[fx.GraphModule, fx.GraphModule]:
    """The forward and the backward graph. It changes `joint.module`.

    Unless they are `to_run`, a random op that is recomputed stays what it is, in place of a pair of
    untyped calls that save and restore the generator.
    """
    with Patches() as patches, torch._guards.tracing(torch._guards.TracingContext(joint.mode)):
        if not to_run:
            patches.wrap(
                "torch._functorch.partitioners:functionalize_rng_ops", lambda _, *args: args[1:3]
            )
        return partitioners.min_cut_rematerialization_partition(
            joint.module, None, num_fwd_outputs=joint.forward_outputs
        )


def _is_gradient(descriptor: Any) -> bool:
    while hasattr(descriptor, "base"):
        descriptor = descriptor.base
    return isinstance(descriptor, descriptors.GradAOTOutput)


def _check_gradients(joint: JointGraph, subject: Subject) -> None:
    """A path can lose a part of the backward pass without an error."""
    signature = Signature(subject)
    given = {id(signature.port(descriptor).tensor) for descriptor in joint.gradients}
    trained = {id(leaf) for leaf in leaves_of(subject.result)}
    for name, parameter in subject.module.named_parameters():
        if id(parameter) in trained and id(parameter) not in given:
            raise ExportFailure(f"a part of the backward is missing: `{name}` gets no gradient")


def _refuse_hidden_writes(graph: fx.GraphModule) -> None:
    """Such a graph would show tensors as if nothing had filled them."""
    for node in _nodes_within(graph):
        name = getattr(node.target, "__name__", "")
        if name.startswith("triton_kernel_wrapper"):
            reason = "without a GPU, torch cannot tell which tensors a Triton kernel writes"
        elif name == "with_effects" and getattr(node.args[1], "namespace", "") == "c10d":
            reason = f"the graph would not say what `{node.args[1]}` sends or overwrites"
        else:
            continue
        raise ExportFailure(reason, frame=stamp_of(node).place.frame)


def _by_dynamo(subject: Subject) -> nn.Module:
    _refuse_captured_tensors(subject)
    with Patches() as patches:
        # Dynamo would drop `record_function` blocks.
        patches.set("torch._dynamo.config:capture_profiler_record_function", True)
        module = dynamo_graph_capture_for_export(subject.module)(*subject.args, **subject.kwargs)
    for node in _nodes_within(module):
        # These name symbols of Dynamo's shape environment, and AOT gets a new one.
        node.meta.pop("unbacked_bindings", None)
    return module


def _by_strict_export(subject: Subject) -> nn.Module:
    _refuse_captured_tensors(subject)
    shapes = dynamic_shapes_of(subject)
    with pytrees.spec_as_constant():
        program = torch.export.export(
            subject.module, subject.args, subject.kwargs, dynamic_shapes=shapes, strict=True
        )
        return program.module(check_guards=False)


def _builds_dtensors(module: nn.Module) -> bool:
    """Strict export turns `from_local` into a call whose arguments pytree must put together."""
    return any(node.target is torch.ops.higher_order.flat_apply for node in _nodes_within(module))


def _nodes_within(module: nn.Module) -> list[fx.Node]:
    graphs = (each.graph for each in module.modules() if isinstance(each, fx.GraphModule))
    return [node for graph in graphs for node in graph.nodes]


_FIRST_STEPS = {
    "dynamo": _by_dynamo,
    "aot": lambda subject: subject.module,
    "strict": _by_strict_export,
}


def _refuse_captured_tensors(subject: Subject) -> None:
    if names := getattr(subject.module, "captured_names", None):
        raise ExportFailure(
            f"Dynamo would give no gradient for `{names[0]}`, which {subject.name} takes from an "
            "outer scope",
            f"pass `{names[0]}` as an argument",
        )


@contextlib.contextmanager
def _fresh_dynamo() -> Iterator[None]:
    """Dynamo remembers sizes that it has seen, and would make those that changed symbolic."""
    torch._dynamo.reset()
    try:
        yield
    finally:
        torch._dynamo.reset()


@contextlib.contextmanager
def _uncompiled(root: nn.Module) -> Iterator[None]:
    compiled = {m: m._compiled_call_impl for m in root.modules() if m._compiled_call_impl}
    for module in compiled:
        module._compiled_call_impl = None
    try:
        yield
    finally:
        for module, call in compiled.items():
            module._compiled_call_impl = call
