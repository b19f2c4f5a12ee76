"""Tells which loaders read all of their dataset, what a loss counts and a checkpoint holds."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    WeightedRandomSampler,
)

from shardlens.patching.patches import Function, Patches
from shardlens.record.recorder import Recorder
from shardlens.record.values import fingerprint

_UNAWARE_OF_RANKS = (RandomSampler, SequentialSampler, WeightedRandomSampler)


def follow_loaders(patches: Patches, recorder: Recorder) -> None:
    frames: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def create(original: Function, loader: Any, /, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        frames[loader] = recorder.stacks.current(sys._getframe())

    def iterate(original: Function, loader: Any) -> Any:
        if loader in frames and recorder.is_live():
            iterable = isinstance(loader.dataset, IterableDataset)
            whole = iterable or _reads_everything(loader)
            recorder.writer.fact("loader", frame=frames[loader], whole=whole, iterable=iterable)
        return original(loader)

    for kind in ("torch.utils.data:DataLoader", "torchdata.stateful_dataloader:StatefulDataLoader"):
        patches.wrap(f"{kind}.__init__", create)
        patches.wrap(f"{kind}.__iter__", iterate)


def _reads_everything(loader: DataLoader[Any]) -> bool:
    batches = loader.batch_sampler
    if batches is None:
        return type(loader.sampler) in _UNAWARE_OF_RANKS
    return type(batches) is BatchSampler and type(batches.sampler) in _UNAWARE_OF_RANKS


def follow_losses(patches: Patches, recorder: Recorder) -> None:
    def take_mean(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)
        if torch.compiler.is_compiling() or not recorder.is_live():
            return loss
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        target, is_mean = given["target"], given.get("reduction", "mean") == "mean"
        if is_mean and type(target) is torch.Tensor and not target.is_floating_point():
            storage = recorder.values.of(target).storage
            if not (storage.made_up or storage.meta or storage.shape_only):
                with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                    count = int(target.ne(given.get("ignore_index", -100)).sum())
                value = recorder.values.of(loss).id
                recorder.writer.fact("counted_targets", value=value, count=count)
        return loss

    patches.wrap("torch.nn.functional:cross_entropy", take_mean)
    patches.wrap("torch.nn.functional:nll_loss", take_mean)


def report_checkpoint(recorder: Recorder, state: Mapping[Any, Any], folder: str) -> None:
    """Of plain tensors under one key, `torch.distributed.checkpoint` keeps one rank's."""
    if not recorder.is_live():
        return
    frame = recorder.stacks.current(sys._getframe())
    for key, tensor in _plain_tensors(state, ""):
        value = recorder.values.of(tensor)
        is_real = not (value.storage.made_up or value.storage.meta)
        fields = {"folder": folder, "key": key, "hash": fingerprint(tensor) if is_real else ""}
        recorder.writer.fact("saved", frame=frame, value=value.id, **fields)


def _plain_tensors(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
    for key, item in state.items():
        if isinstance(item, Mapping):
            yield from _plain_tensors(item, f"{prefix}{key}.")
        elif type(item) in (torch.Tensor, torch.nn.Parameter) and item.layout == torch.strided:
            yield f"{prefix}{key}", item
