"""Compares what the ranks hold of a value with the unsharded value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from shardlens.jobs.validate import native
from shardlens.jobs.validate.outline import Held, Outline, Spread
from shardlens.jobs.validate.processes import Process
from shardlens.jobs.validate.program import Axis, AxisKind, Comparison, Outcome, Probe

Holdings = dict[int, Held]
"""One value, as each rank holds it."""
DISTURBED_RUNS = 4


class Reference(NamedTuple):
    """An unsharded run, whose graph stays in the process that captured it."""

    process: Process
    graph: int
    outline: Outline

    def values(self, probes: Sequence[int], noisy: bool = False) -> dict[int, torch.Tensor]:
        values = self.process.call("evaluate", self.graph, list(probes), noisy)
        return dict(zip(probes, values, strict=True))

    def disturbed(self, probes: Sequence[int]) -> list[dict[int, torch.Tensor]]:
        return [self.values(probes, noisy=True) for _ in range(DISTURBED_RUNS)]


class Match(NamedTuple):
    comparison: Comparison
    spread: Spread
    """The layout under which the pieces come nearest."""

    @property
    def rank(self) -> int:
        return self.spread.owner(self.comparison.element)

    @property
    def differs(self) -> bool:
        return self.comparison.outcome == Outcome.DIFFERS


class Matcher:
    """A plain tensor declares no layout, so it is given the one that fits best."""

    def __init__(self, outlines: list[Outline], values: native.Values) -> None:
        self.values = values
        self._epsilon = max(outline.epsilon for outline in outlines)
        self._terms = max(outline.terms for outline in outlines)

    @property
    def rounding(self) -> float:
        """Next to a number, one that is smaller by this factor may be a rounding error."""
        return native.compare(torch.ones(1), torch.ones(1), self._epsilon, self._terms).tolerance

    def pieces(self, holdings: Holdings, ranks: Sequence[int]) -> list[torch.Tensor]:
        return [self.values[Probe(rank, holdings[rank].probe)] for rank in ranks]

    def full(self, holdings: Holdings, spread: Spread) -> torch.Tensor | None:
        """None if the pieces do not fit the layout."""
        try:
            value, unequal = native.assemble(spread.axes, self.pieces(holdings, spread.ranks))
        except (KeyError, RuntimeError, IndexError):
            return None
        return None if unequal else value

    def same_everywhere(self, holdings: Holdings) -> bool:
        return self.full(holdings, plain_spread(tuple(holdings), AxisKind.REPLICATE)) is not None

    def match(
        self,
        holdings: Holdings,
        expected: torch.Tensor,
        sums: bool,
        disturbed: Callable[[], list[torch.Tensor]] | None = None,
    ) -> Match | None:
        """With `sums`, plain pieces may be terms. None if no layout gives the expected shape."""

        def best(variants: list[torch.Tensor]) -> Match | None:
            matches = [self._worst(holdings, layout, expected, variants) for layout in layouts]
            return min(filter(None, matches), key=_error, default=None)

        layouts = self._layouts(holdings, tuple(expected.shape), sums)
        found = best([])
        return best(disturbed()) if found and found.differs and disturbed else found

    def _worst(
        self,
        holdings: Holdings,
        spreads: list[Spread],
        expected: torch.Tensor,
        variants: list[torch.Tensor],
    ) -> Match | None:
        matches = []
        for spread in spreads:
            value = self.full(holdings, spread)
            if value is None or value.shape != expected.shape:
                return None
            comparison = native.compare(value, expected, self._epsilon, self._terms, variants)
            matches.append(Match(comparison, spread._replace(shape=tuple(value.shape))))
        return max(matches, key=_error)

    def _layouts(
        self, holdings: Holdings, shape: tuple[int, ...], sums: bool
    ) -> list[list[Spread]]:
        """Under a layout, each of its spreads must give the expected value."""
        first = next(iter(holdings.values()))
        if first.spread:
            return [[first.spread]]
        ranks = tuple(holdings)
        distinct = self._distinct(holdings)
        dims = [
            d
            for d, sizes in enumerate(zip(first.shape, shape, strict=False))
            if len(set(sizes)) > 1
        ]
        if dims:
            return [[plain_spread(group, AxisKind.SHARD, dims[0])] for group in {ranks, distinct}]
        layouts = [[plain_spread((rank,), AxisKind.REPLICATE) for rank in distinct]]
        if sums and len(distinct) > 1 and self.pieces(holdings, ranks)[0].is_floating_point():
            for group, reduce in {(ranks, "sum"), (distinct, "sum"), (ranks, "avg")}:
                layouts.append([plain_spread(group, AxisKind.PARTIAL, reduce=reduce)])
        return layouts

    def _distinct(self, holdings: Holdings) -> tuple[int, ...]:
        found: dict[int, torch.Tensor] = {}
        for rank, piece in zip(holdings, self.pieces(holdings, list(holdings)), strict=True):
            if not any(
                piece.dtype == other.dtype and piece.equal(other) for other in found.values()
            ):
                found[rank] = piece
        return tuple(found)


def plain_spread(ranks: tuple[int, ...], kind: AxisKind, dim: int = 0, reduce: str = "") -> Spread:
    return Spread(ranks, ("",), (Axis(kind, len(ranks), dim, reduce=reduce),), ())


def probes_of(holdings: Holdings) -> list[Probe]:
    return [Probe(rank, held.probe) for rank, held in holdings.items()]


def _error(match: Match) -> float:
    return match.comparison.error
