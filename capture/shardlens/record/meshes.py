"""Describes process groups, device meshes and placements."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from shardlens.record.group_labels import GroupLabels
from shardlens.record.simulation import Simulation
from shardlens.record.writer import Writer


class Meshes:
    def __init__(self, writer: Writer, simulation: Simulation) -> None:
        self._writer = writer
        self._simulation = simulation
        self.labels = GroupLabels(simulation.request.groups)
        self._groups: dict[str, int] = {}
        self._described_ranks: set[Sequence[int]] = set()
        self._axis_names: dict[str, str] = {}
        self._settled: set[str] = set()
        self._by_identity: dict[tuple[int, bool], tuple[DeviceMesh, int]] = {}
        self._by_value: dict[str, int] = {}
        self.on_mesh: Callable[[int, DeviceMesh], None] | None = None
        """Called when a mesh that holds this rank gets its id."""

    def learn_names(self, mesh: DeviceMesh, holds_tensors: bool = False) -> None:
        """Lets the mesh's axes name their groups.

        Meshes share the group of all ranks. It is called by the first axis that a DTensor lies on,
        and until there is one by the first name that says more than "world".
        """
        groups = getattr(mesh, "_dim_group_names", ())
        for group, name in zip(groups, mesh.mesh_dim_names or (), strict=False):
            known = self._axis_names.get(group, "world")
            if group not in self._settled and (holds_tensors or known == "world"):
                self._axis_names[group] = name
                if name != known:
                    self._groups.pop(group, None)
            if holds_tensors:
                self._settled.add(group)

    def group(self, group: dist.ProcessGroup, fallback: str = "") -> int:
        key = group.group_name
        if key not in self._groups:
            ranks, name = self._simulation.peers.name_of(group)
            self._described_ranks.add(ranks)
            whole = "world" if len(ranks) == dist.get_world_size() else fallback
            is_bare = self._axis_names.get(key, "world") == "world"
            record = {
                "name": self._axis_names.get(key, whole),
                "ranks": _describe_ranks(ranks),
                "label": self.labels.of(group, ranks) if is_bare else "",
                "key": name,
                "connected": self._simulation.backends.connects_eagerly,
            }
            self._groups[key] = self._writer.define("group", record)
        return self._groups[key]

    def has_all_groups(self) -> bool:
        """Whether the trace has the ranks of each group of this rank, but for the trivial ones."""
        unseen = self._simulation.peers.ranks_of_groups() - self._described_ranks
        return all(len(ranks) in (1, self._simulation.request.world_size) for ranks in unseen)

    def mesh(self, mesh: DeviceMesh, holds_tensors: bool = True) -> int:
        known = self._by_identity.get((id(mesh), holds_tensors))
        if known is None:
            self.learn_names(mesh, holds_tensors)
            with torch._C._DisableTorchDispatch():
                known = self._by_identity[id(mesh), holds_tensors] = (mesh, self._define(mesh))
        return known[1]

    def _define(self, mesh: DeviceMesh) -> int:
        names = list(mesh.mesh_dim_names or (f"dim{axis}" for axis in range(mesh.ndim)))
        if not mesh.mesh_dim_names and tuple(mesh.shape) == (dist.get_world_size(),):
            names = ["world"]
        coordinate = list(mesh.get_coordinate() or ())
        try:
            groups = [self.group(mesh.get_group(a), names[a]) for a in range(len(coordinate))]
        except (RuntimeError, ValueError, KeyError):
            # The mesh has no process groups, or they have been destroyed.
            groups, coordinate = [], []
        record = {
            "device": mesh._device_type,
            "names": names,
            "shape": list(mesh.shape),
            "coordinate": coordinate,
            "groups": groups,
        }
        key = str(record)
        if key not in self._by_value:
            self._by_value[key] = self._writer.define("mesh", record)
            if coordinate and self.on_mesh:
                self.on_mesh(self._by_value[key], mesh)
        return self._by_value[key]


def _describe_ranks(ranks: Sequence[int]) -> list[int] | dict[str, int]:
    if isinstance(ranks, range):
        return {"first": ranks.start, "step": ranks.step, "count": len(ranks)}
    return list(ranks)


def describe_placement(placement: Any) -> dict[str, Any]:
    text = str(placement)
    if placement.is_replicate():
        return {"kind": "replicate", "text": text}
    if placement.is_partial():
        reduce = "norm" if hasattr(placement, "norm_type") else placement.reduce_op
        # A masked sum's text holds its mask, which is no part of the type.
        text = f"MaskP({reduce})" if re.match("_?Mask", type(placement).__name__) else text
        return {"kind": "partial", "text": text, "reduce": reduce}
    split_factor = int(getattr(placement, "split_factor", 1))
    return {"kind": "shard", "text": text, "dim": placement.dim, "split_factor": split_factor}
