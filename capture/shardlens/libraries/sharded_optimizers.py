"""FSDP's and ZeRO's optimizer state, which each rank holds in a way that no other can mirror."""

from __future__ import annotations

import inspect
import sys
from typing import Any

import torch.distributed as dist

from shardlens.cluster.objects import Objects
from shardlens.patching.patches import Function, Patches

_FSDP = "torch.distributed.fsdp._optim_utils"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"


def install_sharded_optimizers(patches: Patches, objects: Objects, is_mirrored: bool) -> None:
    """With `is_mirrored`, some ranks do not run."""

    def list_keys(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A rank has state only for parameters in its shard. The others have the rest."""
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        keys, own = original(**given)
        if given.get("merge_keys") and own:
            trained = (p for p in given["param_key_to_param"].values() if p.requires_grad)
            names = (tuple(given["param_to_fqns"][parameter]) for parameter in trained)
            managed = (name for name in names if name[0] in given["fqn_to_fsdp_param_info"])
            key = sys.modules[_FSDP]._OptimStateKey
            keys = sorted({*keys, *(key(name, True) for name in managed)})
        return keys, own

    def consolidate(original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        def broadcast(state: Any, src_rank: int, group: Any, **_: Any) -> Any:
            """torch would save the numbers of large tensors."""
            source = dist.get_group_rank(group, src_rank)
            sent = [state] if source == group.rank() else None
            arrived, result = objects.exchange(
                "consolidate_state_dict", "broadcast", group, source, sent
            )
            if arrived and not result.absent:
                return arrived[0]
            share = optimizer._partition_parameters()[source]
            groups = [{"params": list(range(len(each["params"])))} for each in share]
            return {"state": {}, "param_groups": groups}

        with Patches() as as_objects:
            as_objects.set(f"{_ZERO}:_broadcast_object", broadcast)
            original(optimizer, *args, **kwargs)

    patches.wrap(f"{_ZERO}:ZeroRedundancyOptimizer.consolidate_state_dict", consolidate)
    if is_mirrored:
        patches.wrap(f"{_FSDP}:_map_param_key_to_optim_keys", list_keys)
