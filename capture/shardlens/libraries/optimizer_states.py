"""Lets a rank gather optimizer state that is spread over ranks in ways that it cannot mirror."""

from __future__ import annotations

import inspect
from types import ModuleType
from typing import Any

import torch.distributed as dist

from shardlens.cluster.peers import Peers
from shardlens.patching.patches import Function, Patches
from shardlens.patching.undeclared import Imports


def install_optimizer_states(patches: Patches, imports: Imports, peers: Peers) -> None:
    def adapt_fsdp(module: ModuleType) -> None:
        def list_keys(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            """A rank has state only for parameters in its shard. The others have the rest."""
            given = inspect.signature(original).bind(*args, **kwargs).arguments
            keys, own = original(**given)
            if given.get("merge_keys") and own:
                trained = (p for p in given["param_key_to_param"].values() if p.requires_grad)
                names = (tuple(given["param_to_fqns"][parameter]) for parameter in trained)
                managed = (name for name in names if name[0] in given["fqn_to_fsdp_param_info"])
                keys = sorted({*keys, *(module._OptimStateKey(name, True) for name in managed)})
            return keys, own

        with patches.feature("FSDP's optimizer state"):
            patches.wrap(module, "_map_param_key_to_optim_keys", list_keys)

    def adapt_zero(module: ModuleType) -> None:
        def consolidate(original: Function, optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
            def broadcast(_: Any, src_rank: int, group: Any, **__: Any) -> dict[str, Any]:
                peers.on_exchange("consolidate_state_dict", "broadcast", group, src_rank)
                share = optimizer._partition_parameters()[dist.get_group_rank(group, src_rank)]
                groups = [{"params": list(range(len(each["params"])))} for each in share]
                return {"state": {}, "param_groups": groups}

            with Patches() as alone:
                alone.set(module, "_broadcast_object", broadcast)
                original(optimizer, *args, **kwargs)

        with patches.feature("ZeRO's optimizer state"):
            patches.wrap(module.ZeroRedundancyOptimizer, "consolidate_state_dict", consolidate)

    imports.after("torch.distributed.fsdp._optim_utils", adapt_fsdp)
    imports.after("torch.distributed.optim.zero_redundancy_optimizer", adapt_zero)
