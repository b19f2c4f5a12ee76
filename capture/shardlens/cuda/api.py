"""Stands in for `torch.cuda` and `torch.accelerator`, as on a host with idle GPUs."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections import defaultdict
from types import SimpleNamespace
from typing import Any, ClassVar

import torch

from shardlens.cuda.compiled_code import show_gpu_to_dynamo
from shardlens.cuda.devices import Devices
from shardlens.cuda.generators import Generators
from shardlens.cuda.marks import is_gpu, mark_of
from shardlens.cuda.streams import ALL_STREAMS, HOST_WAITS, ExternalStream, Streams
from shardlens.cuda.viewers import is_shown_cuda
from shardlens.patching.patches import Function, Patches
from shardlens.request import Request

_SHARED_KIB = {80: 164, 90: 228, 100: 228, 103: 228}
"""Of a multiprocessor, by compute capability. Other GPUs have 100."""


class _Properties(SimpleNamespace):
    pass


def _properties_of(request: Request) -> _Properties:
    shared = _SHARED_KIB.get(request.gpu_capability, 100) << 10
    return _Properties(
        name=request.gpu_name,
        major=request.gpu_capability // 10,
        minor=request.gpu_capability % 10,
        total_memory=request.gpu_memory,
        multi_processor_count=request.gpu_multiprocessors,
        warp_size=32,
        clock_rate=1_980_000,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        gcnArchName=request.gpu_name,
        max_threads_per_block=1024,
        max_threads_per_multi_processor=2048,
        regs_per_multiprocessor=65536,
        shared_memory_per_block=49152,
        shared_memory_per_multiprocessor=shared,
        L2_cache_size=50 << 20,
        shared_memory_per_block_optin=shared - 1024,
        is_integrated=0,
        is_multi_gpu_board=0,
        pci_bus_id=0,
        pci_device_id=0,
        pci_domain_id=0,
        uuid="00000000-0000-0000-0000-000000000000",
    )


class Graph:
    """The work ran while it was captured, and a replay would show nothing new."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def replay(self, *args: Any, **kwargs: Any) -> None:
        pass

    capture_begin = capture_end = reset = pool = instantiate = register_generator_state = replay
    enable_debug_mode = debug_dump = replay


class MemoryPool:
    id = (0, 0)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass


class DeviceContext(contextlib.AbstractContextManager[None]):
    """Under Dynamo it does nothing, which breaks no graph."""

    devices: ClassVar[Devices]

    def __init__(self, device: Any) -> None:
        is_idle = device is None or torch.compiler.is_dynamo_compiling()
        self.idx = -1 if is_idle else self.devices.index_of(device)
        self.prev_idx = -1

    def __enter__(self) -> None:
        if self.idx >= 0:
            self.prev_idx, self.devices.current = self.devices.current, self.idx

    def __exit__(self, *error: object) -> None:
        if self.prev_idx >= 0:
            self.devices.current = self.prev_idx


class DeviceOf(DeviceContext):
    def __init__(self, obj: Any) -> None:
        is_marked = isinstance(obj, torch.Tensor) and not torch.compiler.is_dynamo_compiling()
        super().__init__(mark if is_marked and is_gpu(mark := mark_of(obj)) else None)


def install_cuda_api(
    patches: Patches, devices: Devices, streams: Streams, generators: Generators, request: Request
) -> None:
    """Code that sees the CPU (`viewers.py`) keeps the true answers, which hold it to the CPU."""
    gpus, properties, sm = request.local_world_size, _properties_of(request), request.gpu_capability
    free_and_total = (request.gpu_memory, request.gpu_memory)

    def answer(module: str, names: str, result: Any, to_all: bool = False) -> None:
        """A function as `result` gets all arguments by position, with their defaults."""

        def call(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            if not to_all and not is_shown_cuda(devices.wants_cuda):
                return original(*args, **kwargs)
            given = _bind(original, args, kwargs)
            return result(*given) if callable(result) else result

        for name in names.split():
            patches.wrap(f"{module}:{name}", call, everywhere=True)

    cuda, accelerator = (functools.partial(answer, f"torch.{n}") for n in ("cuda", "accelerator"))
    for api in (cuda, accelerator):
        api("is_available", True)
        api("device_count", gpus)
        api("current_stream", lambda *_: streams.current)
        api("set_stream", streams.switch)
        api("synchronize", lambda *_: streams.wait(HOST_WAITS, ALL_STREAMS))
        api("empty_cache reset_peak_memory_stats reset_accumulated_memory_stats", None)
        api("memory_allocated max_memory_allocated memory_reserved max_memory_reserved", 0)
        api("memory_stats", lambda *_: defaultdict(int))
    accelerator("current_accelerator", torch.device("cuda"))
    accelerator("set_device_index set_device_idx", devices.choose)
    accelerator("current_device_index current_device_idx", lambda: devices.current)
    accelerator("get_memory_info", free_and_total)
    accelerator("empty_host_cache", None)
    answer("torch._C", "_get_accelerator _accelerator_getAccelerator", torch.device("cuda"))
    cuda("set_device", devices.choose)
    cuda("current_device", lambda: devices.current)
    cuda("default_stream", streams.default)
    cuda("get_stream_from_external", ExternalStream)
    cuda("is_initialized is_bf16_supported is_tf32_supported can_device_access_peer", True)
    cuda("is_current_stream_capturing", False)
    cuda("get_device_name", properties.name)
    cuda("get_device_properties", properties)
    cuda("get_device_capability", (properties.major, properties.minor))
    cuda("get_arch_list", lambda: [f"sm_{sm}"])
    cuda("get_gencode_flags", f"-gencode compute=compute_{sm},code=sm_{sm}")
    cuda("mem_get_info", free_and_total)
    cuda("init ipc_collect set_sync_debug_mode", None)
    cuda("get_sync_debug_mode utilization memory_usage device_memory_used", 0)
    cuda("power_draw temperature clock_rate", 0)
    _answer_about_memory(cuda)
    cuda("manual_seed", lambda seed: generators.seed(seed, [devices.current]), to_all=True)
    cuda("manual_seed_all", lambda seed: generators.seed(seed, range(gpus)), to_all=True)
    cuda("seed", lambda: generators.seed(None, [devices.current]))
    cuda("seed_all", lambda: generators.seed(None, range(gpus)))
    cuda("initial_seed", lambda: generators.of(None).initial_seed())
    cuda("get_rng_state", lambda device: generators.of(device).get_state(), to_all=True)
    cuda("get_rng_state_all", lambda: [generators.of(i).get_state() for i in range(gpus)])
    cuda("set_rng_state", lambda state, device: generators.restore([state], device), to_all=True)
    cuda("set_rng_state_all", lambda states: generators.restore(states, 0))
    cuda("graph_pool_handle", (0, 0))
    cuda("make_graphed_callables", lambda callables, *_: callables)
    answer("torch.cuda.profiler", "start stop", None, to_all=True)
    answer("torch.cuda.nccl", "version", (2, 27, 5))
    answer("torch.cuda.nvtx", "range_push range_pop range_start range_end mark", 0, to_all=True)
    answer("torch.cuda.memory", "_snapshot", lambda *_: {"segments": [], "device_traces": []})
    answer("torch.cuda.memory", "_record_memory_history _dump_snapshot", None)
    answer("torch.cuda._pin_memory_utils", "pin_memory unpin_memory", None, to_all=True)
    answer("torch.cuda.amp.common", "amp_definitely_not_available", False, to_all=True)
    answer("torch.distributed", "is_nccl_available", True)
    _replace_classes(patches, devices)
    show_gpu_to_dynamo(patches, _Properties)


def _answer_about_memory(cuda: Function) -> None:
    cuda("memory_cached max_memory_cached", 0)
    cuda("memory_summary list_gpu_processes", "")
    cuda("memory_snapshot", lambda *_: [])
    cuda("host_memory_stats", lambda: defaultdict(int))
    cuda("memory_stats_as_nested_dict host_memory_stats_as_nested_dict", lambda *_: _nested_zeros())
    cuda("reset_max_memory_allocated reset_max_memory_cached", None)
    cuda("reset_peak_host_memory_stats reset_accumulated_host_memory_stats", None)
    cuda("set_per_process_memory_fraction caching_allocator_enable", None)
    cuda("get_per_process_memory_fraction", 1.0)
    cuda("get_allocator_backend", "native")
    cuda("use_mem_pool caching_allocator_disabled", lambda *_: contextlib.nullcontext())


def _nested_zeros() -> dict[str, Any]:
    return defaultdict(lambda: defaultdict(lambda: defaultdict(int)))


def _replace_classes(patches: Patches, devices: Devices) -> None:
    def enter_index(_: Function, block: Any) -> None:
        block.prev_idx = devices.current
        devices.current = devices.current if block.idx is None else block.idx

    def leave_index(_: Function, block: Any, *error: object) -> None:
        devices.current = block.prev_idx

    def exchange(_: Function, index: int) -> int:
        """The Dynamo of older torches calls this for a block of `torch.cuda.device`."""
        if index < 0:
            return -1
        previous, devices.current = devices.current, index
        return previous

    DeviceContext.devices = devices
    patches.wrap("torch.cuda:_exchange_device", exchange)
    patches.wrap("torch.cuda:_maybe_exchange_device", exchange)
    patches.set("torch.cuda:device", DeviceContext)
    patches.set("torch.cuda:device_of", DeviceOf)
    patches.wrap("torch.accelerator:device_index.__enter__", enter_index)
    patches.wrap("torch.accelerator:device_index.__exit__", leave_index)
    patches.set("torch.cuda:graph", lambda cuda_graph, *_, **__: contextlib.nullcontext())
    patches.set("torch.cuda:CUDAGraph", Graph)
    patches.set("torch.cuda:MemPool", MemoryPool)
    patches.set("torch.autograd.profiler:emit_nvtx.__enter__", lambda _: None)
    patches.set("torch.autograd.profiler:emit_nvtx.__exit__", lambda *_: False)
    for name in ("set_symm_mem_for_comm", "set_allocate_memory_from_process_group_for_comm"):
        patches.set(f"torch.distributed.fsdp:FSDPModule.{name}", lambda *_, **__: None)


def _bind(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Raises the `TypeError` that the real function would."""
    if inspect.isbuiltin(function):
        return args
    call = _signature(function).bind(*args, **kwargs)
    call.apply_defaults()
    return call.args


_signature = functools.cache(inspect.signature)
