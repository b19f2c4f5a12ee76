"""Names the process groups that no device mesh names."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence

import torch.distributed as dist

# These keep their groups in variables of a module.
_HOLDERS = ("megatron.core.parallel_state", "deepspeed.utils.groups")
_SAYS_NOTHING = re.compile(
    r"groups?|grp|pg|process|comm|new|sub|subgroup|my|own|cur|current|this|default|undefined|self|.?"
)
_USUAL = {
    "tensor_model_parallel": "tp",
    "pipeline_model_parallel": "pp",
    "expert_model_parallel": "ep",
    "context_parallel": "cp",
    "data_parallel": "dp",
    "model_parallel": "mp",
    "dp_with_cp": "dp_cp",
    "intra_distributed_optimizer_instance": "optimizer_shards",
}


class GroupLabels:
    """By the configuration, by `group_desc`, or by the first variable that holds the group."""

    def __init__(self, configured: dict[str, list[int]]) -> None:
        self._configured = {_layout(ranks): name for name, ranks in configured.items()}
        self._variables: dict[str, str] = {}
        self._taken: dict[str, Sequence[int]] = {}

    def note_variable(self, group: dist.ProcessGroup, variable: str) -> None:
        if group.group_name not in self._variables and (label := _from_variable(variable)):
            self._variables[group.group_name] = label

    def of(self, group: dist.ProcessGroup, ranks: Sequence[int]) -> str:
        if self._configured and (configured := self._configured.get(_layout(ranks))):
            return configured
        if group is dist.group.WORLD:
            return ""
        for holder in filter(None, map(sys.modules.get, _HOLDERS)):
            for variable, value in vars(holder).items():
                if value is group:
                    self.note_variable(group, variable)
        described = group.group_desc
        if described.isupper() or described in ("undefined", "default_pg"):
            described = _from_variable(described)
        elif described.startswith("mesh_") or ":split:" in described:
            return ""
        label = described or self._variables.get(group.group_name, "")
        # Two groups of other ranks must not look alike.
        return label if self._taken.setdefault(label, ranks) == ranks else ""


def _from_variable(name: str) -> str:
    """`_TENSOR_MODEL_PARALLEL_GROUP` is "tp", `ring_pg` is "ring", and `group` is nothing."""
    text = "_".join(word for word in name.lower().split("_") if not _SAYS_NOTHING.fullmatch(word))
    for long, short in _USUAL.items():
        text = text.replace(long, short)
    return text


def _layout(ranks: Sequence[int]) -> tuple[int, ...]:
    first = min(ranks)
    return tuple(sorted(rank - first for rank in ranks))
