"""Writes an exported graph, its partition and its subgraphs as the records of a trace."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import fx
from torch.distributed.tensor import DTensor

from shardlens.jobs.export.node_writer import NodeWriter, stamp_of
from shardlens.jobs.export.paths import JointGraph
from shardlens.jobs.export.signature import Signature
from shardlens.jobs.export.subject import Subject
from shardlens.jobs.export.tables import Tables
from shardlens.record.recorder import Recorder

_POSITION = ("batch", "head", "q_index", "kv_index")
_SUBGRAPH_INPUTS = {
    "sdpa_mask": _POSITION,
    "mask_graph": _POSITION,
    "sdpa_score": ("score", *_POSITION),
    "fw_graph": ("score", *_POSITION),
    "joint_graph": ("score", *_POSITION, "output.grad"),
}
"""What FlexAttention passes to its subgraphs, before the tensors that they capture."""


class GraphWriter:
    """The joint graph is written first, since partitioning changes it."""

    def __init__(self, recorder: Recorder, joint: JointGraph, subject: Subject) -> None:
        self._tables = Tables(recorder)
        self._joint = joint
        self._signature = Signature(subject)
        graph = joint.module.graph
        self._placeholders = graph.find_nodes(op="placeholder")
        self._descriptors = list(graph.output_node().meta["desc"])
        self._results = list(graph.output_node().args[0])
        self._positions = {node.name: index for index, node in enumerate(graph.nodes)}
        self._operands = {node.name: _operand_names(node) for node in graph.nodes}
        self._subgraphs = {
            name: module
            for name, module in joint.module.named_modules()
            if name and isinstance(module, fx.GraphModule)
        }
        self._gradients = [
            pair
            for pair in joint.marks.gradients
            if all(node and node.graph is graph for node, _ in pair)
        ]
        self._input_specs: dict[str, Any] = {}
        self._output_specs: dict[str, Any] = {}
        for compound in joint.marks.compounds:
            for node, spec in compound.inputs:
                if node and spec:
                    self._input_specs.setdefault(node.name, spec)
            self._output_specs |= {n.name: spec for n, spec in compound.outputs if n and spec}

    def write_joint(self) -> None:
        nodes = self._begin("joint", self._joint.module)
        self._write_inputs(nodes)
        backward = False
        for node in self._joint.module.graph.nodes:
            backward |= node.op == "call_function" and _is_backward(node)
            nodes.write(node, backward)
        self._write_outputs(nodes, self._results)
        nodes.write_gradients(self._gradients)

    def write_partitioned(self, forward: fx.GraphModule, backward: fx.GraphModule) -> None:
        nodes = self._begin("partitioned", self._joint.module)
        self._write_inputs(nodes)
        count = self._joint.forward_outputs
        forward_results = forward.graph.output_node().args[0]
        for module, is_backward in ((forward, False), (backward, True)):
            nodes.begin_part(module, self._renames(module.graph))
            for node in self._keep_compounds_together(module.graph):
                nodes.write(node, is_backward)
            if not is_backward:
                self._write_outputs(nodes, forward_results[:count])
        self._write_outputs(nodes, [None] * count + list(backward.graph.output_node().args[0]))
        nodes.write_gradients(self._gradients)

    def write_subgraphs(self) -> None:
        for name, module in self._subgraphs.items():
            nodes = self._begin("subgraph", module, name.rpartition(".")[2])
            known = _SUBGRAPH_INPUTS.get(name.rpartition(".")[2].rstrip("_0123456789"), ())
            for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
                label = known[index] if index < len(known) else f"arg{index - len(known)}"
                self._write_role(nodes.value_of(node, None), "input", label)
            for node in module.graph.nodes:
                nodes.write(node, backward=None)
            nodes.close()
            for node in module.graph.output_node().all_input_nodes:
                self._write_role(nodes.value_of(node, None), "output", "output")

    def _begin(self, role: str, module: fx.GraphModule, name: str = "") -> NodeWriter:
        self._tables.writer.fact("graph", role=role, name=name, first_value=self._tables.values)
        return NodeWriter(self._tables, module, self._signature.constants)

    def _write_inputs(self, nodes: NodeWriter) -> None:
        for node in self._placeholders:
            if isinstance(node.meta.get("val"), torch.Tensor):
                port = self._signature.port(node.meta["desc"])
                spec = None
                if _is_shard(node.meta["desc"]):
                    own = port.tensor._spec if isinstance(port.tensor, DTensor) else None
                    spec = self._input_specs.get(node.name, own)
                self._write_role(nodes.value_of(node, spec), port.role, port.name)

    def _write_outputs(self, nodes: NodeWriter, results: Iterable[Any]) -> None:
        nodes.close()
        for node, original, descriptor in zip(
            results, self._results, self._descriptors, strict=False
        ):
            if isinstance(node, fx.Node) and descriptor is not None:
                port = self._signature.port(descriptor)
                spec = None
                if _is_shard(descriptor):
                    name = original.name
                    spec = self._output_specs.get(name) or self._input_specs.get(name)
                self._write_role(nodes.value_of(node, spec), port.role, port.name)

    def _write_role(self, value: int | None, kind: str, name: str) -> None:
        if value is not None:
            record = {"value": value, "kind": kind, "name": name, "module": -1}
            self._tables.writer.write("role", record)

    def _renames(self, graph: fx.Graph) -> dict[str, str]:
        """The partitioner merges equal nodes. Their users show which one stands for which."""
        renames: dict[str, str] = {}
        for node in graph.nodes:
            before, after = self._operands.get(node.name, []), _operand_names(node)
            if len(before) == len(after):
                renames |= {old: new for old, new in zip(before, after, strict=True) if old != new}
        return renames

    def _keep_compounds_together(self, graph: fx.Graph) -> Iterator[fx.Node]:
        """The partitioner delays nodes one by one, and so tears DTensor ops apart."""
        groups: dict[Any, list[fx.Node]] = {}
        for node in graph.nodes:
            groups.setdefault(_group_of(node), []).append(node)
        own_positions = {node: index for index, node in enumerate(graph.nodes)}
        for node in graph.nodes:
            due, pending = [], [node]
            while pending:
                members = groups.pop(_group_of(pending.pop()), [])
                due += members
                pending += [needed for member in members for needed in member.all_input_nodes]
            if all(member.name in self._positions for member in due):
                yield from sorted(due, key=lambda member: self._positions[member.name])
            else:
                yield from sorted(due, key=own_positions.__getitem__)


def _group_of(node: fx.Node) -> Any:
    compounds = stamp_of(node).compounds
    return compounds[0] if compounds and node.op == "call_function" else node


def _is_backward(node: fx.Node) -> bool:
    return stamp_of(node).place.backward or node.meta.get("partitioner_tag") == "is_backward"


def _is_shard(descriptor: Any) -> bool:
    return getattr(descriptor, "attr", None) == "_local_tensor"


def _operand_names(node: fx.Node) -> list[str]:
    names: list[str] = []
    if node.op == "call_function":
        fx.node.map_arg((node.args, node.kwargs), lambda operand: names.append(operand.name))
    return names
