"""Tells where FSDP1 keeps each parameter. It hides them in one flat tensor for each unit."""

from __future__ import annotations

import itertools
from typing import Any

from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder


def follow_flat_parameters(patches: Patches, recorder: Recorder) -> None:
    units = itertools.count()

    def shard(original: Function, handle: Any, /) -> None:
        original(handle)
        if not handle.uses_sharded_strategy or not recorder.is_live():
            return
        # FSDP learns the order of its units in the first iteration.
        recorder.simulation.steps.first_may_differ = True
        flat = handle.flat_param
        starts = itertools.accumulate(flat._numels_with_padding, initial=0)
        offsets = itertools.compress(starts, (not pads for pads in flat._is_padding_mask))
        places = {
            (info.module, info.param_name): (offset, shape)
            for info, offset, shape in zip(flat._param_infos, offsets, flat._shapes, strict=True)
        }
        for tied in flat._shared_param_infos:
            places[tied.module, tied.param_name] = places[tied.prim_module, tied.prim_param_name]
        unit = {"unit": next(units), "group": recorder.meshes.group(handle.process_group)}
        for (module, name), (offset, shape) in places.items():
            recorder.writer.fact(
                "flat_parameter",
                module=recorder.modules.id(module),
                name=name,
                type=recorder.values.type_without_strides(flat.dtype, shape),
                offset=offset,
                shard=flat.numel(),
                **unit,
            )

    patches.wrap("torch.distributed.fsdp._flat_param:FlatParamHandle.shard", shard)
