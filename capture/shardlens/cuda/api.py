"""Stands in for `torch.cuda` and `torch.accelerator`, as on a host with idle H100s."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule

from shardlens.cuda.devices import Devices
from shardlens.patching.callers import called_by_torch
from shardlens.patching.patches import Function, Patches

GPU_NAME = "NVIDIA H100 80GB HBM3"
_MEMORY = 80 << 30
_CONSTANTS = """is_available is_initialized device_count current_device current_device_index
    current_accelerator get_device_properties get_device_capability is_bf16_supported"""


class _Properties(SimpleNamespace):
    pass


_PROPERTIES = _Properties(
    name=GPU_NAME,
    major=9,
    minor=0,
    total_memory=_MEMORY,
    multi_processor_count=132,
    warp_size=32,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    shared_memory_per_block=49152,
    shared_memory_per_multiprocessor=233472,
    L2_cache_size=50 << 20,
    shared_memory_per_block_optin=232448,
    is_integrated=0,
    is_multi_gpu_board=0,
    pci_bus_id=0,
    pci_device_id=0,
    pci_domain_id=0,
    uuid="00000000-0000-0000-0000-000000000000",
)


class Event:
    """Work runs at once, so every event has happened."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def record(self, stream: Any = None) -> None:
        pass

    wait = record

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True

    def elapsed_time(self, end: Event) -> float:
        return 1.0


class Stream(contextlib.nullcontext[None]):
    """Work runs at once, so every stream is idle."""

    cuda_stream = stream_id = device_index = priority = 0
    device = torch.device("cuda", 0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -3

    def wait_stream(self, other: Any) -> None:
        pass

    wait_event = wait_stream

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


class Graph:
    """The work ran while it was captured, and a replay would show nothing new."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def replay(self, *args: Any, **kwargs: Any) -> None:
        pass

    capture_begin = capture_end = reset = pool = instantiate = register_generator_state = replay


class MemoryPool:
    id = (0, 0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


def install_cuda_api(patches: Patches, devices: Devices, gpus: int) -> None:
    """torch itself keeps the true answers, which hold it to its CPU code."""

    def set_device(device: Any) -> None:
        index = device if isinstance(device, int) else torch.device(device).index
        devices.ask_for_cuda()
        devices.current = devices.current if index is None else index

    def answer(owner: Any, names: str, result: Any, to_torch: bool = False) -> None:
        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not to_torch and called_by_torch():
                return original(*args, **kwargs)
            return result(*args, **kwargs) if callable(result) else result

        for name in names.split():
            patches.wrap(owner, name, call)

    stream = Stream()
    for api in (torch.cuda, torch.cuda.memory, torch.accelerator, torch.accelerator.memory):
        answer(api, "is_available is_initialized", True)
        answer(api, "device_count", gpus)
        answer(api, "set_device set_device_index set_device_idx", set_device)
        answer(api, "current_device current_device_index", lambda: devices.current)
        answer(api, "current_stream default_stream", lambda *_, **__: stream)
        answer(api, "stream device_index", lambda *_: contextlib.nullcontext())
        answer(api, "init synchronize set_stream empty_cache ipc_collect", None)
        answer(api, "reset_peak_memory_stats reset_max_memory_allocated", None)
        answer(api, "reset_max_memory_cached", None)
        answer(api, "use_mem_pool", lambda *_, **__: contextlib.nullcontext())
        answer(api, "reset_accumulated_memory_stats set_per_process_memory_fraction", None)
        answer(api, "memory_allocated max_memory_allocated", 0)
        answer(api, "memory_reserved max_memory_reserved", 0)
        answer(api, "memory_stats", lambda *_, **__: defaultdict(int))
        answer(api, "memory_summary", "")
        answer(api, "mem_get_info get_memory_info", (_MEMORY, _MEMORY))
    answer(torch.accelerator, "current_accelerator", torch.device("cuda"))
    answer(torch.cuda, "get_device_name", _PROPERTIES.name)
    answer(torch.cuda, "get_device_properties", _PROPERTIES)
    answer(torch.cuda, "get_device_capability", (_PROPERTIES.major, _PROPERTIES.minor))
    answer(torch.cuda, "is_bf16_supported is_tf32_supported can_device_access_peer", True)
    answer(torch.cuda, "is_current_stream_capturing", False)
    # The CPU's generator draws for the GPU too, so seeding only the GPU must seed it.
    for api in (torch.cuda, torch.cuda.random):
        answer(api, "manual_seed manual_seed_all", torch.default_generator.manual_seed)
        answer(api, "initial_seed", torch.initial_seed)
        answer(api, "get_rng_state", lambda *_, **__: torch.get_rng_state(), to_torch=True)
        answer(api, "get_rng_state_all", lambda: [torch.get_rng_state()] * gpus)
        answer(api, "set_rng_state", lambda s, *_, **__: torch.set_rng_state(s), to_torch=True)
        answer(api, "set_rng_state_all", lambda states: torch.set_rng_state(states[0]))
    answer(torch.cuda, "graph", lambda *_, **__: contextlib.nullcontext())
    answer(torch.cuda, "graph_pool_handle", (0, 0))
    answer(torch.cuda, "make_graphed_callables", lambda callables, *_, **__: callables)
    answer(torch.cuda, "utilization memory_usage device_memory_used", 0)
    answer(torch.cuda, "power_draw temperature clock_rate", 0)
    answer(torch.cuda, "seed seed_all set_sync_debug_mode", None)
    answer(torch.cuda.profiler, "start stop", None)
    answer(torch.cuda.nccl, "version", (2, 27, 5))
    answer(torch.cuda.memory, "_snapshot", lambda *_, **__: {"segments": [], "device_traces": []})
    answer(torch.cuda.memory, "_record_memory_history _dump_snapshot", None)
    answer(torch.distributed, "is_nccl_available", True)
    for name in ("range_push", "range_pop", "mark"):
        patches.set(torch.cuda.nvtx, name, lambda *_: 0)
    patches.set(torch.cuda.device, "__enter__", lambda _: None)
    patches.set(torch.cuda.device, "__exit__", lambda *_: False)
    patches.set(torch.autograd.profiler.emit_nvtx, "__enter__", lambda _: None)
    patches.set(torch.autograd.profiler.emit_nvtx, "__exit__", lambda *_: False)
    with patches.feature("pinned checkpoints"):
        for name in ("pin_memory", "unpin_memory"):
            patches.wrap(import_module("torch.cuda._pin_memory_utils"), name, lambda *_: None)
    # torch's own code gets these in place of CUDA's streams.
    patches.set(torch.cpu.Stream, "synchronize", Stream.synchronize)
    patches.set(torch.cpu.Stream, "query", Stream.query)
    patches.set(torch.cuda, "Stream", Stream)
    patches.set(torch.cuda, "Event", Event)
    patches.set(torch.cuda, "CUDAGraph", Graph)
    patches.set(torch.cuda, "MemPool", MemoryPool)
    patches.set(torch.cuda, "default_generators", (torch.default_generator,) * gpus)
    for name, stand_in in (("Stream", Stream), ("Event", Event)):
        patches.set(torch, name, _for_users(getattr(torch, name), stand_in))
    patches.set(torch.Tensor, "record_stream", lambda *_: None)
    for kind in ("Double", "Float", "Half", "BFloat16", "Long", "Int", "Short", "Byte", "Bool"):
        patches.set(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))
    with patches.feature("questions about the GPU in compiled code"):
        _let_dynamo_ask()
    patches.wrap(torch.Tensor, "type", _type_of)
    for storage in (torch.UntypedStorage, torch.TypedStorage):
        patches.set(storage, "cuda", lambda itself, *_, **__: itself)
    for name in ("set_symm_mem_for_comm", "set_allocate_memory_from_process_group_for_comm"):
        patches.wrap(FSDPModule, name, lambda *_, **__: None)
    patches.wrap(torch, "set_default_tensor_type", _with_cpu_type)


def _let_dynamo_ask() -> None:
    """It takes the answers of the real functions for constants, and knows those by identity."""
    from torch._dynamo.utils import common_constant_types
    from torch._dynamo.variables.torch import constant_fold_functions

    common_constant_types.add(_Properties)
    for api in (torch.cuda, torch.accelerator):
        for name in filter(vars(api).__contains__, _CONSTANTS.split()):
            constant_fold_functions[getattr(api, name)] = None


def _with_cpu_type(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    named = (a.replace("torch.cuda.", "torch.") if isinstance(a, str) else a for a in args)
    return original(*named, **kwargs)


def _type_of(original: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
    found = _with_cpu_type(original, tensor, *args, **kwargs)
    is_name = isinstance(found, str)
    return found.replace("torch.", "torch.cuda.") if is_name and tensor.is_cuda else found


def _for_users(real: type, stand_in: type) -> type:
    """A class that is the real one to torch, and to subclasses."""

    class Either(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: Any) -> bool:
            return type.__instancecheck__(real if cls is either else cls, instance)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls is not either:
                return super().__call__(*args, **kwargs)
            return (real if called_by_torch() else stand_in)(*args, **kwargs)

    either = Either(real.__name__, (real,), {"__module__": "torch"})
    return either
