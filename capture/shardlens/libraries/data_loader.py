"""Loads data in the run's own process: workers take longer to start than a few batches to load."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch

from shardlens.patching.callers import called_by_torch
from shardlens.patching.patches import Function, Patches


def install_data_loading(patches: Patches) -> None:
    """A dataset that expects workers finds itself in the only one."""
    workers: list[Any] = []

    @contextmanager
    def as_worker(worker: Any) -> Iterator[None]:
        workers.append(worker)
        try:
            yield
        finally:
            workers.pop()

    def create_iterator(original: Function, loader: Any) -> Any:
        worker = None
        if loader.num_workers:
            seed = torch.initial_seed()
            worker = SimpleNamespace(id=0, num_workers=1, seed=seed, dataset=loader.dataset)
        with as_worker(worker), Patches() as alone:
            if worker and loader.worker_init_fn:
                with _own_random_state():
                    loader.worker_init_fn(0)
            for option in ("num_workers", "timeout"):
                alone.set_own(loader, option, 0)
            iterator = original(loader)
        iterator._shardlens_worker = worker
        return iterator

    def iterate(original: Function, loader: Any) -> Any:
        with Patches() as alone:
            alone.set_own(loader, "_iterator", None)
            return original(loader)

    def fetch(original: Function, iterator: Any) -> Any:
        with as_worker(getattr(iterator, "_shardlens_worker", None)):
            return original(iterator)

    def describe_worker(original: Function) -> Any:
        # torch would collate into shared memory.
        return workers[-1] if workers and not called_by_torch() else original()

    patches.wrap("torch.utils.data:DataLoader._get_iterator", create_iterator)
    patches.wrap("torch.utils.data:DataLoader.__iter__", iterate)
    patches.wrap("torch.utils.data.dataloader:_BaseDataLoaderIter.__next__", fetch)
    patches.wrap("torch.utils.data:get_worker_info", describe_worker)
    patches.wrap("torchdata.stateful_dataloader:StatefulDataLoader._get_iterator", create_iterator)


@contextmanager
def _own_random_state() -> Iterator[None]:
    """Seeding a worker must not seed the model."""
    numpy = sys.modules.get("numpy")
    on_gpu = torch.cuda.get_rng_state()
    states = torch.get_rng_state(), random.getstate(), numpy and numpy.random.get_state()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        torch.cuda.set_rng_state(on_gpu)
        random.setstate(states[1])
        if numpy:
            numpy.random.set_state(states[2])
