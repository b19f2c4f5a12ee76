"""Records the types that the `spmd_types` package keeps on plain tensors."""

from __future__ import annotations

import torch

from shardlens.record.writer import Writer


class SpmdTypes:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._written: dict[int, str] = {}

    def note(self, tensor: torch.Tensor, value: int) -> None:
        """A type can be declared after the tensor is made, and be changed."""
        attributes = vars(tensor)
        types = attributes.get("_local_type")
        if not types or not isinstance(types, dict):
            return
        shards = {
            axis: f"S({dim})"
            for dim, axes in enumerate(attributes.get("_partition_spec") or ())
            for axis in (axes if isinstance(axes, tuple) else (axes,))
        }
        text = ", ".join(sorted(f"{a!r}: {shards.get(a) or repr(t)}" for a, t in types.items()))
        if self._written.get(value) != text:
            self._written[value] = text
            self._writer.fact("spmd_type", value=value, text=text)
