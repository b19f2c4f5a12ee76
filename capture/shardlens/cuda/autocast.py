"""Casts the GPU's tensors as CUDA's autocast would, and the host's as the CPU's does."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch

from shardlens.cuda.devices import Devices
from shardlens.cuda.marks import is_host, mark_of
from shardlens.cuda.viewers import is_asked_by_worker
from shardlens.patching.patches import Function, Patches
from shardlens.tensors.operators import map_tensors, tensors_in

# Which ops CUDA casts is read from the dispatcher. Those that are not named here run in float32.
_LOWER = """_convolution conv1d conv2d conv3d conv_tbc conv_transpose1d conv_transpose2d
    conv_transpose3d convolution prelu addmm addmv addr matmul einsum mm mv linalg_vecdot linear
    addbmm baddbmm bmm chain_matmul linalg_multi_dot lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _scaled_dot_product_flash_attention scaled_dot_product_attention"""
_WIDEST = """addcdiv addcmul atan2 bilinear cross dot vdot grid_sampler index_put tensordot
    scatter_add"""
_UNLESS_GIVEN = """prod softmax log_softmax cumprod cumsum linalg_vector_norm linalg_matrix_norm
    sum"""
# cuDNN runs these in float16, whichever dtype autocast was given.
_RECURRENT = "lstm gru rnn_tanh rnn_relu"
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
# Dynamo's Python dispatcher passes keys from above, which would lead to the same kernel again.
_BELOW_AUTOCAST = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.AutocastCPU)


class Autocast:
    """All tensors take the CPU's autocast, so that is on while either device's is.

    torch keeps the state of CUDA's as ever. That of the host's is kept here.
    """

    def __init__(self, devices: Devices) -> None:
        self._devices = devices
        self._host_dtype: torch.dtype | None = None
        self._library: torch.library.Library | None = None

    def install(self, patches: Patches) -> None:
        patches.wrap("torch:autocast.__init__", self._create)
        patches.wrap("torch:autocast.__enter__", self._enter)
        patches.wrap("torch:autocast.__exit__", self._leave)
        patches.wrap("torch.amp:GradScaler.__init__", self._create_scaler)

    def _create(
        self, original: Function, block: Any, /, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        devices = self._devices
        # Code that sees the CPU restores the state that it found there.
        if device_type == "cpu" and devices.has_gpu_tensors and is_asked_by_worker():
            device_type = "cuda"
        if str(device_type).startswith("cuda"):
            devices.ask_for_cuda()
        original(block, device_type, *args, **kwargs)
        if devices.wants_cuda and block._enabled and self._library is None:
            self._register_kernels()

    def _create_scaler(self, original: Function, scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        # The first steps would overflow and be skipped, and not on all simulated ranks alike.
        scaler._init_scale = 1.0

    def _enter(self, original: Function, block: Any) -> Any:
        result = original(block)
        if self._devices.wants_cuda:
            if block.device == "cpu":
                block.outer_host_dtype = self._host_dtype
                self._host_dtype = block.fast_dtype if block._enabled else None
            self._switch()
        return result

    def _leave(self, original: Function, block: Any, /, *error: Any) -> Any:
        result = original(block, *error)
        if self._devices.wants_cuda:
            if block.device == "cpu":
                self._host_dtype = getattr(block, "outer_host_dtype", None)
            self._switch()
        return result

    def _switch(self) -> None:
        dtype = _cuda_dtype() or self._host_dtype
        torch.set_autocast_enabled("cpu", dtype is not None)
        torch.set_autocast_dtype("cpu", dtype or torch.bfloat16)

    def _register_kernels(self) -> None:
        on_cpu, on_cuda = (
            set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
            for key in ("AutocastCPU", "AutocastCUDA")
        )
        on_cuda |= {
            f"aten::{rnn}.{form}" for rnn in _RECURRENT.split() for form in ("input", "data")
        }
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for full_name in sorted(on_cpu | on_cuda):
                namespace, _, name = full_name.partition("::")
                packet, _, overload = name.partition(".")
                if namespace != "aten" or not hasattr(torch.ops.aten, packet):
                    continue
                op = getattr(getattr(torch.ops.aten, packet), overload or "default")
                of_cpu = (
                    torch.library.get_kernel(op, "AutocastCPU") if full_name in on_cpu else None
                )
                of_cuda = _kernel(op, packet) if full_name in on_cuda else None
                # The CPU's own kernel keeps the cast weights, as CUDA's does.
                is_shared = of_cpu is not None and packet in _LOWER.split()
                kernel = self._by_device(op, of_cpu, of_cuda, is_shared)
                self._library.impl(name, kernel, "AutocastCPU", with_keyset=True)

    def _by_device(
        self, op: Any, of_cpu: Any, of_cuda: Function | None, is_shared: bool
    ) -> Function:
        def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
            marks = map(mark_of, tensors_in(args))
            on_host = all(is_host(self._devices.presumed(mark)) for mark in marks)
            dtype = self._host_dtype if on_host else _cuda_dtype()
            if dtype is not None and of_cpu is not None and (on_host or is_shared):
                torch.set_autocast_dtype("cpu", dtype)
                try:
                    return of_cpu.call_boxed(keys, *args, **kwargs)
                finally:
                    self._switch()
            if dtype is not None and of_cuda is not None and not on_host:
                return of_cuda(*args, **kwargs)
            return op.redispatch(keys & _BELOW_AUTOCAST, *args, **kwargs)

        return kernel


def _cuda_dtype() -> torch.dtype | None:
    return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None


def _kernel(op: Any, name: str) -> Callable[..., Any]:
    names = [argument.name for argument in op._schema.arguments]
    lower, widest, unless_given = (name in ops.split() for ops in (_LOWER, _WIDEST, _UNLESS_GIVEN))

    def kernel(*args: Any, **kwargs: Any) -> Any:
        if name == "binary_cross_entropy":
            raise RuntimeError(
                "binary_cross_entropy and BCELoss are unsafe to autocast; use "
                "binary_cross_entropy_with_logits or BCEWithLogitsLoss"
            )
        with torch._C._ExcludeDispatchKeyGuard(_AUTOCAST):
            if unless_given:
                position = names.index("dtype")
                given = args[position] if position < len(args) else kwargs.get("dtype")
                if given is None and _is_eligible(args[0]):
                    return op(*args[:position], **kwargs | {"dtype": torch.float32})
                return op(*args, **kwargs)
            dtype = torch.float32
            is_wide = any(t.dtype == dtype for t in tensors_in([*args, *kwargs.values()]))
            if lower or (widest and not is_wide):
                dtype = torch.get_autocast_dtype("cuda")
            elif name in _RECURRENT.split():
                dtype = torch.float16
            args, kwargs = map_tensors(
                lambda tensor: tensor.to(dtype) if _is_eligible(tensor) else tensor, (args, kwargs)
            )
            return op(*args, **kwargs)

    return kernel


def _is_eligible(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_meta
