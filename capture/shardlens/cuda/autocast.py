"""Makes the CPU's autocast cast what CUDA's would, and lets `GradScaler` run."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch

from shardlens.cuda.devices import Devices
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
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)


def install_autocast(patches: Patches, devices: Devices) -> None:
    def is_cuda(device_type: Any) -> bool:
        return isinstance(device_type, str) and devices.map(device_type) is not device_type

    def create(
        original: Function, block: Any, /, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        if is_cuda(device_type):
            device_type = "cpu"
            if not args and kwargs.get("dtype") is None:
                kwargs["dtype"] = torch.get_autocast_dtype("cuda")
        original(block, device_type, *args, **kwargs)
        if devices.wants_cuda and block._enabled:
            _register_kernels()

    def follow(original: Function, block: Any, /, *args: Any) -> Any:
        """Libraries ask `is_autocast_enabled()`, which means CUDA."""
        result = original(block, *args)
        if devices.wants_cuda:
            enabled = torch.is_autocast_enabled("cpu")
            torch.set_autocast_enabled("cuda", enabled)
            dtype = torch.get_autocast_dtype("cpu") if enabled else torch.float16
            torch.set_autocast_dtype("cuda", dtype)
        return result

    def decorate(original: Function, /, *args: Any, device_type: str, **kwargs: Any) -> Any:
        return original(*args, device_type="cpu" if is_cuda(device_type) else device_type, **kwargs)

    def create_scaler(
        original: Function, scaler: Any, /, device: str = "cuda", *args: Any, **kwargs: Any
    ) -> None:
        original(scaler, "cpu" if is_cuda(device) else device, *args, **kwargs)
        # The first steps would overflow and be skipped, and not on all simulated ranks alike.
        scaler._init_scale = 1.0

    patches.wrap(torch.autocast, "__init__", create)
    patches.wrap(torch.autocast, "__enter__", follow)
    patches.wrap(torch.autocast, "__exit__", follow)
    patches.wrap(torch.amp, "custom_fwd", decorate)
    patches.wrap(torch.amp, "custom_bwd", decorate)
    patches.wrap(torch.amp.GradScaler, "__init__", create_scaler)


@functools.cache
def _register_kernels() -> torch.library.Library:
    """The kernels last as long as the cache holds their library."""
    on_cpu, on_cuda = (
        set(torch._C._dispatch_get_registrations_for_dispatch_key(key))
        for key in ("AutocastCPU", "AutocastCUDA")
    )
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for full_name in sorted(on_cpu | on_cuda):
            namespace, _, name = full_name.partition("::")
            packet, _, overload = name.partition(".")
            shared = full_name in on_cpu and packet in _LOWER.split()
            if namespace != "aten" or not hasattr(torch.ops.aten, packet) or shared:
                continue
            op = getattr(getattr(torch.ops.aten, packet), overload or "default")
            kernel = _kernel(op, packet) if full_name in on_cuda else None
            library.impl(name, kernel or torch.library.fallthrough_kernel, "AutocastCPU")
    return library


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
                dtype = torch.get_autocast_dtype("cpu")
            args, kwargs = map_tensors(
                lambda tensor: tensor.to(dtype) if _is_eligible(tensor) else tensor, (args, kwargs)
            )
            return op(*args, **kwargs)

    return kernel


def _is_eligible(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() and tensor.dtype != torch.float64 and not tensor.is_meta
