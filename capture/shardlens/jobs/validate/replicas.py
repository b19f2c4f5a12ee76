"""Finds the sets of ranks that run one copy of a module on one batch."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable
from typing import NamedTuple

from shardlens.jobs.validate.errors import Incomparable
from shardlens.jobs.validate.matching import Holdings, Matcher, plain_spread
from shardlens.jobs.validate.outline import Held, Outline, Root, RootCall, Spread
from shardlens.jobs.validate.program import AxisKind

Family = dict[int, Root]
"""One module of the script, on each rank that has it."""


class Replica(NamedTuple):
    family: Family
    ranks: tuple[int, ...]

    @property
    def root(self) -> Root:
        return self.family[self.ranks[0]]

    def holdings(self, pick: Callable[[Root], Held]) -> Holdings:
        """From the replica's ranks, or from those of the value's mesh."""
        try:
            spread = pick(self.root).spread
            return {r: pick(self.family[r]) for r in (spread.ranks if spread else self.ranks)}
        except LookupError:
            raise Incomparable("the ranks do not call it alike") from None


def find_families(outlines: list[Outline]) -> list[Family]:
    """Only those that take part in the sharding, or in a pipeline."""
    families: dict[Hashable, Family] = defaultdict(dict)
    for outline in outlines:
        seen: Counter[Hashable] = Counter()
        sends = any(step.name in ("send", "recv") for step in outline.steps)
        for root in outline.roots:
            if root.calls and (sends or root.averaged or _is_distributed(outline, root)):
                kind = (root.class_name, *root.calls[0].members)
                families[kind, seen[kind]][outline.rank] = root
                seen[kind] += 1
    return list(families.values())


def find_replicas(family: Family, outlines: list[Outline], matcher: Matcher) -> list[Replica]:
    """Ranks belong together when DTensors join them, unless each feeds in a batch of its own."""
    groups = {rank: {rank} for rank in family}
    for rank, root in family.items():
        for ranks in _meshes(outlines[rank], root):
            joined = set().union(*(groups[member] for member in ranks if member in groups))
            groups.update(dict.fromkeys(joined, joined))
    replicas = []
    for ranks in sorted({tuple(sorted(group)) for group in groups.values()}):
        replica = Replica(family, ranks)
        calls = enumerate(replica.root.calls)
        inputs = [(call, i) for call, record in calls for i in range(len(record.inputs))]
        if parts := _by_batch(replica, inputs, outlines, matcher):
            replicas += parts
        elif all(input_spread(replica, *position, outlines, matcher) for position in inputs):
            replicas.append(replica)
        elif communicates_by_hand(outlines[ranks[0]], replica.root):
            replicas += [Replica(family, (rank,)) for rank in ranks]
        else:
            raise Incomparable(
                "an input differs between ranks, and no placement is declared for it"
            )
    return replicas


def _by_batch(
    replica: Replica, inputs: list[tuple[int, int]], outlines: list[Outline], matcher: Matcher
) -> list[Replica]:
    """Parameters may span more ranks than an input does, as SimpleFSDP's do."""
    for call, position in inputs:
        holdings = replica.holdings(lambda root: root.calls[call].inputs[position])  # noqa: B023
        spreads = [
            _declared(outlines[rank], replica.family[rank].calls[call], held)
            for rank, held in holdings.items()
        ]
        parts = sorted({tuple(sorted(spread.ranks)) for spread in spreads if spread})
        if all(spreads) and len(parts) > 1 and not matcher.same_everywhere(holdings):
            return [Replica(replica.family, ranks) for ranks in parts]
    return []


def input_spread(
    replica: Replica, call: int, position: int, outlines: list[Outline], matcher: Matcher
) -> Spread | None:
    """A plain input lies as the `from_local` that it reaches declares, or is replicated."""
    holdings = replica.holdings(lambda root: root.calls[call].inputs[position])
    first = next(iter(holdings.values()))
    if first.spread:
        return first.spread
    declared = _declared(outlines[replica.ranks[0]], replica.root.calls[call], first)
    if declared and set(declared.ranks) <= set(replica.ranks):
        return declared
    if matcher.same_everywhere(holdings):
        return plain_spread(replica.ranks, AxisKind.REPLICATE)
    return None


def sender_of(replica: Replica, outlines: list[Outline]) -> int | None:
    """The rank from which a stage of a pipeline receives its input."""
    outline = outlines[replica.ranks[0]]
    origins = [origin for held in replica.root.calls[-1].inputs for origin in held.origins]
    steps = [outline.steps[step] for step in sorted(outline.ancestors(origins))]
    return next((step.signature[1][0] for step in steps[::-1] if step.name == "recv"), None)  # type: ignore[index]


def _declared(outline: Outline, call: RootCall, given: Held) -> Spread | None:
    """For each view that is computed from the input, how many leading sizes it has kept."""
    kept = {given.view: len(given.shape)}
    for index in call.steps:
        step = outline.steps[index]
        reached = [kept[view] for view in step.inputs if view in kept]
        if not reached:
            continue
        spread = step.outputs[0].spread if step.outputs else None
        if step.name == "dtensor.from_local" and spread:
            dims = [axis.dim for axis in spread.axes if axis.kind == AxisKind.SHARD]
            terms = any(axis.kind == AxisKind.PARTIAL for axis in spread.axes)
            direct = step.inputs[0] == given.view
            return spread if direct or (dims and not terms and max(dims) < reached[0]) else None
        for output in step.outputs:
            same = (a == b for a, b in zip(output.shape, given.shape[: max(reached)], strict=False))
            kept[output.view] = [*same, False].index(False)
    return None


def _meshes(outline: Outline, root: Root) -> set[tuple[int, ...]]:
    steps = [outline.steps[index] for call in root.calls for index in call.steps]
    held = [output for step in steps for output in step.outputs]
    held += [tensor for call in root.calls for tensor in call.inputs]
    held += [t for name, t in root.calls[0].members.items() if name not in root.averaged]
    return {tensor.spread.ranks for tensor in held if tensor.spread}


def communicates_by_hand(outline: Outline, root: Root) -> bool:
    """Whether the module's own code calls collectives."""
    steps = (index for call in root.calls for index in call.steps)
    return any(outline.steps[i].kind == "collective" and not outline.place(i).agent for i in steps)


def _is_distributed(outline: Outline, root: Root) -> bool:
    return bool(_meshes(outline, root)) or communicates_by_hand(outline, root)
