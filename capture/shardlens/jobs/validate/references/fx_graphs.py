"""Runs exported FX graphs node by node, so that their ops are recorded like any others."""

from __future__ import annotations

from collections import Counter
from typing import Any

from torch import fx

from shardlens.jobs.validate.errors import Incomparable

RunOrder = list[list[str]]
"""As `server/analysis/graph/run_order.h` describes it."""


def run_graph(module: fx.GraphModule, inputs: dict[str, Any], order: RunOrder) -> list[Any]:
    """`inputs` go by the placeholders' names. Nodes that `order` leaves out run when needed."""
    graph = module.graph
    interpreter = fx.Interpreter(module, garbage_collect_values=False)
    values = interpreter.env
    values.update({node: inputs[node.name] for node in graph.find_nodes(op="placeholder")})
    labelled = _labelled(graph)
    groups = [[labelled[label] for label in group if label in labelled] for group in order]
    ordered = {node for group in groups for node in group}

    def provide_operands(node: fx.Node) -> None:
        for operand in node.all_input_nodes:
            if operand in values:
                continue
            if operand in ordered:
                raise Incomparable(f"`{node.name}` comes before its operand `{operand.name}`")
            provide_operands(operand)
            values[operand] = interpreter.run_node(operand)

    for group in groups or [[node] for node in graph.nodes if node not in values]:
        # A bucket's collectives start together, so none may need the result of another.
        for node in group:
            provide_operands(node)
        for node in group:
            values[node] = interpreter.run_node(node)
    provide_operands(graph.output_node())
    return list(interpreter.run_node(graph.output_node()))


def run_partitioned(
    forward: fx.GraphModule, backward: fx.GraphModule, outputs: int, inputs: dict[str, Any]
) -> list[Any]:
    """Backward gets the tangents and what forward returns after its `outputs`, and nothing else."""
    results = run_graph(forward, inputs, [])
    nodes = forward.graph.output_node().args[0]
    given = {name: value for name, value in inputs.items() if name.startswith("tangents")}
    given |= {n.name: v for n, v in zip(nodes[outputs:], results[outputs:], strict=True)}
    return results[:outputs] + run_graph(backward, given, [])


def _labelled(graph: fx.Graph) -> dict[str, fx.Node]:
    counts: Counter[str] = Counter()
    labelled = {}
    for node in graph.nodes:
        if node.op == "call_function":
            name = str(node.target)
            labelled[f"{name}#{counts[name]}"] = node
            counts[name] += 1
    return labelled
