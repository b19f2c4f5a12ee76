"""Writes FX nodes as local ops, inside the DTensor ops that they were traced from."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from shardlens.jobs.export.places import Place
from shardlens.jobs.export.stamps import STAMP, Compound, Operand, Stamp
from shardlens.jobs.export.tables import Named, Tables, Value
from shardlens.record.stacks import NONE
from shardlens.tensors.operators import tensors_in

_UNSTAMPED = Stamp(Place(), ())


def stamp_of(node: fx.Node) -> Stamp:
    return node.meta.get(STAMP, _UNSTAMPED)


class NodeWriter:
    """Writes one graph. Nodes are known by name, which a partition's parts share."""

    def __init__(self, tables: Tables, module: fx.GraphModule, constants: dict[int, str]) -> None:
        """`constants` names, by their `id`, the tensors that modules hold as plain attributes."""
        self._tables = tables
        self._constants = constants
        self._results: dict[str, Any] = {}
        """For each node a `Value`, or a list of results."""
        self._distributed: dict[tuple[int, int], Value] = {}
        self._views: dict[int, list[Value]] = {}
        """By shard: as what the DTensor level knows it, plain or distributed; the latest last."""
        self._open: list[tuple[Compound, bool]] = []
        """With whether its `enter` was written."""
        self._context = tables.context(Place())
        self.begin_part(module, {})

    def begin_part(self, module: fx.GraphModule, renames: dict[str, str]) -> None:
        self._module = module
        self._renames = renames
        self._computed = {node.name for node in module.graph.nodes if node.op == "call_function"}

    def write(self, node: fx.Node, backward: bool | None) -> None:
        """`backward` is None in a subgraph, which belongs to neither part."""
        if node.op != "call_function":
            return
        if node.target is operator.getitem:
            results = self._results.get(node.args[0].name)
            self._results[node.name] = results[node.args[1]] if isinstance(results, list) else None
            return
        known = self._tables.operator(node.target)
        has_effect = known and (known.written or known.kind == "read")
        if not has_effect and not tensors_in(node.meta.get("val")):
            return
        place, compounds = stamp_of(node)
        self.close(keep=compounds)
        agent = "partitioner" if place.backward and backward is False else ""
        is_forward_code = place.recompute or (not place.backward and place.frame != NONE)
        place = place._replace(
            backward=bool(backward), recompute=bool(backward) and is_forward_code
        )
        self._context = self._tables.context(place, agent)
        for compound in compounds[len(self._open) :]:
            self._enter(compound)
        self._write_op(node, shares_storage=bool(known and known.kind in ("view", "wait")))

    def close(self, keep: tuple[Compound, ...] = ()) -> None:
        """Leaves the open compounds, but for those that `keep` begins with."""
        while [compound for compound, _ in self._open] != list(keep[: len(self._open)]):
            compound, entered = self._open.pop()
            if entered:
                outputs = [self._define_operand(output) for output in compound.outputs]
                self._tables.writer.write("leave", [value.id for value in outputs if value])

    def value_of(self, node: fx.Node, spec: Any) -> int | None:
        """The id of an input or an output of the graph; None if it is no tensor."""
        local = self._local(node)
        return self._show_as(local, spec).id if isinstance(local, Value) else None

    def write_gradients(self, pairs: list[tuple[Operand, Operand]]) -> None:
        """Those of which this graph has computed both sides."""
        for pair in pairs:
            shards = [self._results.get(node.name) if node else None for node, _ in pair]
            values = [
                self._as(shard, operand.spec).id
                for shard, operand in zip(shards, pair, strict=True)
                if isinstance(shard, Value)
            ]
            if len(values) == len(pair):
                self._tables.writer.write("gradient", *values)

    def _local(self, node: fx.Node) -> Any:
        if node.name not in self._results and node.op != "call_function":
            example = self._example(node)
            is_tensor = isinstance(example, torch.Tensor)
            self._results[node.name] = self._tables.plain(example) if is_tensor else None
            if name := self._constants.get(id(example)):
                role = {"kind": "buffer", "name": name, "module": NONE}
                self._tables.writer.write("role", role | {"value": self._results[node.name].id})
        return self._results.get(node.name)

    def _example(self, node: fx.Node) -> Any:
        if node.op != "get_attr":
            return node.meta.get("val")
        attribute = operator.attrgetter(str(node.target))(self._module)
        return Named(node.target) if isinstance(attribute, fx.GraphModule) else attribute

    def _resolve(self, operand: Operand) -> Value | None:
        node = operand.node
        if node is None:
            return None
        local = self._results.get(self._renames.get(node.name, node.name)) or self._local(node)
        return local if isinstance(local, Value) else None

    def _as(self, local: Value, spec: Any) -> Value:
        if spec is None:
            return local
        key = (local.id, self._tables.type_of_spec(spec))
        if key not in self._distributed:
            self._distributed[key] = self._tables.distributed(local, key[1])
        return self._distributed[key]

    def _define_operand(self, operand: Operand) -> Value | None:
        local = self._resolve(operand)
        if local is None:
            return None
        value = self._as(local, operand.spec)
        self._views.setdefault(local.id, []).append(value)
        return value

    def _show_as(self, local: Value, spec: Any) -> Value:
        """Writes the boundary that makes a shard another kind of tensor without any node."""
        value = self._as(local, spec)
        views = self._views.setdefault(local.id, [])
        if views and value not in views and not self._is_inside():
            name = "redistribute"
            if local in (value, views[-1]):
                name = "to_local" if value == local else "from_local"
            call = self._tables.boundary(f"dtensor.{name}")
            self._tables.writer.write("enter", call, self._context, NONE, [views[-1].id])
            self._tables.writer.write("leave", [value.id])
        if value not in views and not self._is_inside():
            views.append(value)
        return value

    def _is_inside(self) -> bool:
        return any(entered for _, entered in self._open)

    def _enter(self, compound: Compound) -> None:
        """A compound that the partitioner has cut through is left out, and its nodes stand bare."""
        shards = [self._resolve(operand) for operand in compound.inputs]
        results = [self._renames.get(n.name, n.name) for n, _ in compound.outputs if n]
        is_whole = all(shards) and not self._computed.isdisjoint(results)
        if is_whole:
            pairs = zip(shards, compound.inputs, strict=True)
            inputs = [self._show_as(shard, operand.spec).id for shard, operand in pairs if shard]
            if compound.function is None:
                call = self._tables.boundary(compound.name)
            else:
                call = self._tables.call(compound.function, compound.args, compound.kwargs)
            self._tables.writer.write("enter", call, self._context, NONE, inputs)
        self._open.append((compound, is_whole))

    def _write_op(self, node: fx.Node, shares_storage: bool) -> None:
        inputs: list[Value] = []

        def example_of(operand: fx.Node) -> Any:
            local = self._local(operand)
            if isinstance(local, Value):
                inputs.append(self._show_as(local, None))
                return self._example(operand)
            example = self._example(operand)
            return Named(operand.name) if tensors_in(example) else example

        args, kwargs = fx.node.map_arg((node.args, node.kwargs), example_of)
        call = self._tables.call(node.target, args, kwargs)
        outputs: list[int] = []

        def define(example: Any) -> Any:
            if isinstance(example, list | tuple):
                return [define(item) for item in example]
            if not isinstance(example, torch.Tensor):
                return None
            value = self._tables.plain(example, inputs[0] if shares_storage and inputs else None)
            if not self._is_inside():
                self._views[value.id] = [value]
            outputs.append(value.id)
            return value

        self._results[node.name] = define(node.meta.get("val"))
        ids = [value.id for value in inputs]
        self._tables.writer.write("op", call, self._context, NONE, ids, outputs)
