"""Tells which loaders read all of their dataset, what a loss counts and a checkpoint holds."""

from __future__ import annotations

import inspect
import itertools
import math
import sys
import weakref
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.distributed.tensor import DTensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from shardlens.patching import events
from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder
from shardlens.record.values import USUAL_TENSORS, fingerprint

_UNAWARE_OF_RANKS = (RandomSampler, SequentialSampler, WeightedRandomSampler)
_MOST_SAMPLES = 256
_LEAST_NUMBERS = 4  # Shorter samples are equal by chance.


def follow_loaders(patches: Patches, recorder: Recorder) -> None:
    frames: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def create(original: Function, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        frames[loader] = recorder.stacks.current(sys._getframe())

    def iterate(original: Function, loader: Any) -> Any:
        if loader in frames and recorder.is_live():
            iterable = isinstance(loader.dataset, IterableDataset)
            whole = iterable or _reads_everything(loader)
            fields = {"whole": whole, "iterable": iterable, **_shuffling(loader)}
            recorder.writer.fact("loader", frame=frames[loader], **fields)
        return original(loader)

    for kind in ("torch.utils.data:DataLoader", "torchdata.stateful_dataloader:StatefulDataLoader"):
        patches.wrap(f"{kind}.__init__", create)
        patches.wrap(f"{kind}.__iter__", iterate)


def report_samples(recorder: Recorder, inputs: list[torch.Tensor]) -> None:
    """Gives a hash for each sample that a top-level module gets, where their numbers are real."""
    if not inputs or type(inputs[0]) is not torch.Tensor:
        return
    batch = inputs[0]
    if batch.ndim < 2 or batch.layout != torch.strided:
        return
    storage = recorder.values.of(batch).storage
    is_real = not (storage.made_up or storage.meta or storage in recorder.values.in_flight)
    if is_real and 1 < len(batch) <= _MOST_SAMPLES and batch.numel() >= _LEAST_NUMBERS * len(batch):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            hashes = [fingerprint(sample) for sample in batch.detach()]
        recorder.writer.fact(
            "samples", frame=recorder.stacks.current(sys._getframe()), hashes=hashes
        )


def _shuffling(loader: DataLoader[Any]) -> dict[str, str]:
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    if type(sampler) is not DistributedSampler or not sampler.shuffle:
        return {}
    seed, size = sampler.seed + sampler.epoch, len(sampler.dataset)
    return {"share": str(sampler.rank), "seed": str(seed), "dataset": str(size)}


def _reads_everything(loader: DataLoader[Any]) -> bool:
    batches = loader.batch_sampler
    if batches is None:
        return type(loader.sampler) in _UNAWARE_OF_RANKS
    return type(batches) is BatchSampler and type(batches.sampler) in _UNAWARE_OF_RANKS


def follow_losses(patches: Patches, recorder: Recorder) -> None:
    """Tells what a mean was divided by, where the numbers for that are real."""
    values = recorder.values

    def is_real(tensor: Any) -> bool:
        known = type(tensor) is torch.Tensor and values.storage_of(tensor.untyped_storage())
        return bool(known and not (known.made_up or known.meta or known.shape_only))

    def take_mean(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if torch.compiler.is_compiling() or not recorder.is_live():
            return loss
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        target, weight = given["target"], given.get("weight", ())
        is_mean = given.get("reduction", "mean") == "mean"
        if is_mean and is_real(target) and not target.is_floating_point():
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                counted = target[target != given.get("ignore_index", -100)]
                count = float(weight[counted.long()].sum()) if is_real(weight) else len(counted)
            recorder.writer.fact("count", value=values.of(loss).id, count=count)
        return loss

    def run_backward(original: Function, /, roots: Any, *args: Any, **kwargs: Any) -> Any:
        is_live = roots and recorder.is_live()
        node: Any = getattr(roots[0], "grad_fn", None) if is_live else None
        while node is not None and node.name() in ("DivBackward0", "MulBackward0"):
            # To unpack what a hook has saved might recompute it.
            if node.name() == "DivBackward0" and node._raw_saved_other.unpack_hook is None:
                divisor = node._raw_saved_other.data
                if is_real(divisor) and divisor.numel() == 1 and node.next_functions[1][0] is None:
                    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                        count = float(divisor)
                    if math.isfinite(count):
                        recorder.writer.fact("count", value=values.of(divisor).id, count=count)
            node = node.next_functions[0][0]
        return original(roots, *args, **kwargs)

    patches.wrap("torch.nn.functional:cross_entropy", take_mean)
    patches.wrap("torch.nn.functional:nll_loss", take_mean)
    events.backward.subscribe(patches, run_backward)


def report_checkpoint(recorder: Recorder, state: Mapping[Any, Any], folder: str) -> None:
    """Of plain tensors under one key, `torch.distributed.checkpoint` keeps one rank's."""
    if not recorder.is_live():
        return
    frame = recorder.stacks.current(sys._getframe())
    for key, item in _leaves_of(state, ""):
        if isinstance(item, bytes):
            fields = {"folder": folder, "key": key, "hash": str(zlib.crc32(item))}
            recorder.writer.fact("saved", frame=frame, **fields)
    for key, tensor in _tensors_of(state):
        if isinstance(tensor, DTensor):
            continue
        value = recorder.values.of(tensor)
        is_real = not (value.storage.made_up or value.storage.meta)
        fields = {"folder": folder, "key": key, "hash": fingerprint(tensor) if is_real else ""}
        recorder.writer.fact("saved", frame=frame, value=value.id, **fields)


def follow_lone_saves(patches: Patches, recorder: Recorder) -> None:
    calls = itertools.count()

    def save(original: Function, /, obj: Any, *args: Any, **kwargs: Any) -> None:
        original(obj, *args, **kwargs)
        state = obj.state_dict() if isinstance(obj, torch.nn.Module) else obj
        if recorder.is_live():
            fields = {"frame": recorder.stacks.current(sys._getframe()), "call": str(next(calls))}
            for key, tensor in _tensors_of(state if isinstance(state, Mapping) else {"": obj}):
                if tensor.is_floating_point() and tensor.ndim:
                    value = recorder.values.of(tensor).id
                    recorder.writer.fact("saved_alone", value=value, key=key, **fields)

    patches.wrap("torch:save", save)


def _tensors_of(state: Mapping[Any, Any]) -> Iterator[tuple[str, torch.Tensor]]:
    for key, item in _leaves_of(state, ""):
        if type(item) in USUAL_TENSORS and item.layout == torch.strided:
            yield key, item


def _leaves_of(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for key, item in state.items():
        if isinstance(item, Mapping):
            yield from _leaves_of(item, f"{prefix}{key}.")
        elif isinstance(item, list | tuple):
            yield from _leaves_of(dict(enumerate(item)), f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", item
