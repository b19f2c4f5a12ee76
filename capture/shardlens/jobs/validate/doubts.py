"""Reasons why a result may differ from its reference and yet be right.

A result that differs while one of these holds is reported as not validated.
"""

from __future__ import annotations

import math

from shardlens.jobs.validate.locating import Alignment, Trail
from shardlens.jobs.validate.matching import Match
from shardlens.jobs.validate.outline import Outline, Root, Step
from shardlens.jobs.validate.program import ArgumentKind, AxisKind, Call

_REORDERS = ("split", "slice", "index", "permute", "transpose", "stack", "select", "gather")
_SCALES = ("aten.mul", "aten.div")
# A logged metric is this small; an activation is not.
_METRIC_ELEMENTS = 8


def about_module(outline: Outline, root: Root) -> str:
    """The unsharded module gets the same parameters and inputs, and nothing else."""
    for call in root.calls:
        for index in call.steps:
            if outline.steps[index].kind == "random":
                return f"it draws random numbers at {outline.place(index).line()}"
    return root.doubt or rearranged_parameter(outline, root)


def about_gradient(outline: Outline, root: Root, name: str) -> str:
    gradient = (root.final_gradients | root.gradients)[name]
    for index in outline.ancestors(root.final_gradients.get(name, gradient).origins):
        step, place = outline.steps[index], outline.place(index)
        in_module = place.module_id in root.module_ids
        after = index > max(gradient.origins, default=0) or place.phase == "backward"
        if (
            step.kind == "collective"
            and step.name != "recv"
            and after
            and not in_module
            and not place.agent
        ):
            return f"the script reduces gradients by itself at {place.line()}"
    return root.gradient_doubt


def rearranged_parameter(outline: Outline, root: Root) -> str:
    """Fused weights are interleaved before they are sharded, which suits only the sharded model."""
    for name, held in root.calls[0].members.items():
        for index in sorted(outline.ancestors(held.origins)) if held.spread else ():
            step, place = outline.steps[index], outline.place(index)
            reorders = step.kind != "dtensor" and any(part in step.name for part in _REORDERS)
            if (
                reorders
                and not place.agent
                and not step.parallelizing
                and _is_weight(outline, index)
            ):
                return f"`{name}` was rearranged for the mesh at {place.line()}"
    return ""


def about_script(
    alignment: Alignment, trail: Trail, result: Match, origins: list[int], gradient: bool
) -> str:
    """The script on one rank is a reference only while it computes the same from the same data."""
    home = alignment.home
    suspects = trail.steps | set(origins)
    sizes = {len(alignment.outlines), *_axis_sizes(home)} - {1}
    # Other data would not give an exact multiple: this is a sum where an average was due.
    is_multiple = any(math.isclose(result.comparison.factor, size, rel_tol=1e-3) for size in sizes)
    for index in sorted(home.ancestors(origins) if gradient and not is_multiple else suspects):
        if _takes_its_own_way(alignment, index):
            return f"its data depends on the rank at {home.place(index).line()}"
    for index in sorted(suspects):
        if _brings_other_data(alignment, index) and not _is_table(alignment, index, suspects):
            return f"its data depends on the rank or their number at {home.place(index).line()}"
    sums = [index for index in sorted(suspects) if _sums_by_hand(home, index)]
    for index in sums:
        before = home.ancestors(home.steps[index].parents)
        if not any(_is_distributed(home, i) or _takes_its_own_way(alignment, i) for i in before):
            return f"it adds up what each rank computes alone at {home.place(index).line()}"
    bordering = suspects.union(*(home.steps[index].parents for index in suspects))
    for index in (
        sorted(home.ancestors(origins) if sums and gradient else bordering) if sums else ()
    ):
        if index in alignment.in_reference and home.place(index).phase != "setup":
            theirs = alignment.reference.steps[alignment.in_reference[index]]
            if size := _scale_by(theirs, sizes):
                return f"the factor {size} at {home.place(index).line()} may be the number of ranks"
    comparison = result.comparison
    is_metric = sums and not gradient and math.prod(result.spread.shape) <= _METRIC_ELEMENTS
    if is_metric and (
        any(home.steps[i].kind == "collective" for i in sums) or _is_read(home, sums)
    ):
        ratio = comparison.found / comparison.expected if comparison.expected else 0
        if any(math.isclose(ratio, size, rel_tol=0.02) for size in sizes):
            return "it is a sum over the ranks, which the script may divide in Python"
    return next(filter(None, (rearranged_parameter(home, root) for root in home.roots)), "")


def inputs_depend_on_rank(alignment: Alignment) -> bool:
    home = alignment.home
    inputs = [held for root in home.roots for call in root.calls for held in call.inputs]
    steps = home.ancestors(origin for held in inputs for origin in held.origins)
    return any(_takes_its_own_way(alignment, i) or _digests(alignment, i)[1:] for i in steps)


def _takes_its_own_way(alignment: Alignment, index: int) -> bool:
    """Whether the ranks differ in the ops that they run, or in those ops' arguments."""
    if alignment.home.place(index).agent:
        return False
    if index not in alignment.on_ranks:
        return True
    first, *others = _on_ranks(alignment, index)
    same = (step.signature == first.signature for step in others)
    return first.kind != "collective" and not all(same)


def _brings_other_data(alignment: Alignment, index: int) -> bool:
    step = alignment.home.steps[index]
    if alignment.home.place(index).agent or index not in alignment.on_ranks:
        return False
    if index not in alignment.in_reference:
        return bool(step.digest)
    theirs = alignment.reference.steps[alignment.in_reference[index]]
    if _digests(alignment, index) != [theirs.digest]:
        return True
    if not step.inputs and "empty" not in step.name and step.signature != theirs.signature:
        return True
    return any(
        ours.spread.shape != other.shape
        if ours.spread
        else math.prod(ours.shape) > math.prod(other.shape)
        for ours, other in zip(step.outputs, theirs.outputs, strict=False)
    )


def _is_table(alignment: Alignment, index: int, suspects: set[int]) -> bool:
    """Positions or a mask, made for the size of a shard and then combined with that shard."""
    home = alignment.home
    step = home.steps[index]
    if step.inputs or step.digest or not step.outputs or index not in alignment.in_reference:
        return False
    theirs = alignment.reference.steps[alignment.in_reference[index]]
    if math.prod(step.outputs[0].shape) >= math.prod(theirs.outputs[0].shape):
        return False

    def is_boundary(other: int) -> bool:
        return home.steps[other].kind == "dtensor"

    for user in suspects:
        plain = home.ancestors([user], stop=is_boundary)
        sources = (home.steps[parent].name for i in plain for parent in home.steps[i].parents)
        if index in plain and "dtensor.to_local" in sources:
            return True
    return False


def _is_read(outline: Outline, steps: list[int]) -> bool:
    reads = (index for index, step in enumerate(outline.steps) if step.kind == "read")
    return not outline.ancestors(reads).isdisjoint(steps)


def _on_ranks(alignment: Alignment, index: int) -> list[Step]:
    pairs = zip(alignment.outlines, alignment.on_ranks.get(index, ()), strict=False)
    return [outline.steps[step] for outline, step in pairs]


def _digests(alignment: Alignment, index: int) -> list[int]:
    return list({step.digest for step in _on_ranks(alignment, index)})


def _sums_by_hand(outline: Outline, index: int) -> bool:
    step, place = outline.steps[index], outline.place(index)
    if step.kind == "collective":
        return "reduce" in step.name and not place.agent
    if step.name != "dtensor.from_local" or place.phase == "backward":
        return False
    axes = (axis for held in step.outputs if held.spread for axis in held.spread.axes)
    return any(axis.kind == AxisKind.PARTIAL for axis in axes)


def _is_distributed(outline: Outline, index: int) -> bool:
    return outline.steps[index].kind in ("dtensor", "collective")


def _is_weight(outline: Outline, index: int) -> bool:
    """Whether a step works on drawn or loaded numbers, rather than on a table being computed."""
    return any(outline.steps[step].digest for step in outline.ancestors([index]))


def _axis_sizes(outline: Outline) -> set[int]:
    spreads = {held.spread for step in outline.steps for held in step.outputs if held.spread}
    return {axis.size for spread in spreads for axis in spread.axes}


def _scale_by(step: Step, sizes: set[int]) -> int | None:
    if not step.name.startswith(_SCALES) or not isinstance(step.signature, Call):
        return None
    argument = step.signature.arguments[1]
    number = argument.integer if argument.kind == ArgumentKind.INTEGER else argument.real
    divisor = number if "div" in step.name else number and 1 / number
    return next((size for size in sizes if math.isclose(divisor, size)), None)
