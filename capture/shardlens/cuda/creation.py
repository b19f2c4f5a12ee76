"""Gives a device to the new tensors whose `device` does not reach the dispatch mode."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from shardlens.cuda.devices import CPU, Devices, disguised, is_disguised
from shardlens.cuda.marks import HOST, PINNED, Mark, is_gpu, mark_of, set_mark
from shardlens.cuda.moves import Moves, is_tracing
from shardlens.cuda.viewers import asker_sees_gpu
from shardlens.patching.patches import Function, Patches

_FACTORIES = "empty zeros ones full rand randn randint randperm arange linspace eye"
_KINDS = "Double Float Half BFloat16 Long Int Short Char Byte Bool"


class Creation:
    def __init__(self, devices: Devices, moves: Moves) -> None:
        self._devices = devices
        self._moves = moves
        self._thread = threading.get_ident()

    def install(self, patches: Patches) -> None:
        # The `torch.device` context recognises factories by identity, and lists them on first use.
        torch.utils._device._device_constructors()
        for name in ("tensor", "as_tensor", "asarray", "sparse_coo_tensor"):
            patches.wrap(f"torch:{name}", self._from_data)
        patches.wrap("torch:Tensor.new_tensor", self._beside)
        patches.wrap("torch:Tensor._make_wrapper_subclass", self._wrapper)
        patches.wrap("torch.utils._device:DeviceContext.__init__", self._create_context)
        if not self._devices.is_simulated:
            return
        patches.set("torch.cuda:_lazy_init", lambda: None)
        if not torch.backends.cuda.is_built():
            # Such a torch does not know what kind of device a bare number means.
            for name in _FACTORIES.split():
                patches.wrap(f"torch:{name}", _name_index)
        patches.wrap("threading:Thread._bootstrap_inner", self._run_thread)
        patches.wrap("torch._subclasses.fake_tensor:FakeTensorMode.dispatch", self._dispatch_fake)
        patches.wrap("torch:Tensor.new", self._beside)
        patches.wrap("torch:frombuffer", _on_host)
        patches.wrap("torch:get_default_device", self._default_device)
        patches.wrap("torch:Tensor.type", self._type)
        patches.wrap("torch:set_default_tensor_type", self._set_default_type)
        for kind in _KINDS.split():
            legacy = self._legacy_type(getattr(torch, f"{kind}Tensor"))
            patches.set(f"torch.cuda:{kind}Tensor", legacy)

    def place_legacy_tensors(self, patches: Patches) -> None:
        """To the dispatch mode, `torch.Tensor(3, 4)` looks like a call from torch's C++."""

        def create(original: Function, kind: type, /, *args: Any, **kwargs: Any) -> Any:
            result = original(kind, *args, **kwargs)
            if args and isinstance(args[0], int | list | tuple) and not is_tracing():
                set_mark(result, self._devices.of_constants)
            return result

        if self._devices.is_simulated:
            patches.wrap("torch:Tensor.__new__", create)

    def _from_data(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        devices, device = self._devices, kwargs.get("device")
        if not devices.is_simulated or is_tracing():
            return self._unmarked(original, args, kwargs)
        data = args[0] if args else next(iter(kwargs.values()), None)
        device = _device_of_context() if device is None else device
        if isinstance(data, torch.Tensor) and not data.is_meta:
            if device is not None and devices.mark_for(device) is not None:
                target = self._moves.destination(data, device)
                kwargs["device"] = CPU if target is None else disguised(target)
            return original(*args, **kwargs)
        mark = self._mark_asked(CPU if device is None else device)
        return self._create(original, mark, args, kwargs)

    def _beside(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """The new tensor is where the first argument is, unless it is told otherwise."""
        if not self._devices.is_simulated or is_tracing() or args[0].is_meta:
            return self._unmarked(original, args, kwargs)
        if kwargs.get("device") is not None:
            return self._create(original, self._mark_asked(kwargs["device"]), args, kwargs)
        mark = mark_of(args[0])
        return self._create(original, HOST if mark is PINNED else mark, args, kwargs)

    def _wrapper(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        result = self._unmarked(original, args, kwargs)
        is_opaque = self._devices.is_simulated and not hasattr(type(result), "__tensor_flatten__")
        if is_opaque and device is not None and not is_tracing():
            set_mark(result, self._mark_asked(device))
        return result

    def _mark_asked(self, device: Any) -> Mark | None:
        mark = self._devices.mark_for(device)
        return None if mark is HOST and not (is_disguised(device) or asker_sees_gpu()) else mark

    def _unmarked(self, original: Function, args: Any, kwargs: dict[str, Any]) -> Any:
        if "device" in kwargs:
            kwargs["device"] = self._devices.really(kwargs["device"])
        if self._devices.is_simulated:
            kwargs.pop("pin_memory", None)
        return original(*args, **kwargs)

    def _create(self, original: Function, mark: Mark | None, args: Any, kwargs: Any) -> Any:
        devices = self._devices
        if kwargs.pop("pin_memory", False):
            if is_gpu(mark):
                raise RuntimeError("Only dense CPU tensors can be pinned")
            mark = PINNED
        if mark is not None and kwargs.get("device") is not None:
            # A GPU's tensor does not share the memory of an array.
            copies = is_gpu(mark) and original.__name__ != "new"
            kwargs["device"] = disguised(mark) if copies else CPU
        if threading.get_ident() != self._thread:
            result = original(*args, **kwargs)
        else:
            outer, devices.of_constants = devices.of_constants, mark
            try:
                result = original(*args, **kwargs)
            finally:
                devices.of_constants = outer
        set_mark(result, mark)
        return result

    def _create_context(self, original: Function, context: Any, /, device: Any) -> None:
        devices = self._devices
        mark = devices.mark_for(device) if devices.is_simulated else None
        original(context, disguised(mark) if mark and is_gpu(mark) else devices.really(device))

    def _default_device(self, original: Function) -> torch.device:
        device = original()
        if not is_disguised(device):
            return device
        return (self._devices.mark_for(device) if asker_sees_gpu() else None) or CPU

    def _run_thread(self, original: Function, thread: threading.Thread) -> None:
        """The run's dispatch mode is the main thread's, and data is often pinned in another."""
        with self._devices.rewriting():
            original(thread)

    def _dispatch_fake(
        self, original: Function, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Tracers switch the run's own dispatch mode off."""
        if kwargs:
            self._devices.rewrite(kwargs)
        return original(mode, op, types, args, kwargs or {})

    def _type(
        self, original: Function, tensor: Any, /, dtype: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """A type such as `torch.FloatTensor` names a device too."""
        if dtype is None:
            name = original(tensor)
            is_cuda = asker_sees_gpu() and is_gpu(self._devices.presumed(mark_of(tensor)))
            return name.replace("torch.", "torch.cuda.") if is_cuda and not tensor.is_meta else name
        if isinstance(dtype, torch.dtype):
            return original(tensor, dtype, *args, **kwargs)
        name = _type_name(dtype)
        cast = original(tensor, name.replace("torch.cuda.", "torch."), *args, **kwargs)
        return cast.to("cuda" if name.startswith("torch.cuda.") else "cpu")

    def _set_default_type(self, original: Function, /, t: Any) -> None:
        name = _type_name(t)
        original(name.replace("torch.cuda.", "torch."))
        on_gpu = name.startswith("torch.cuda.")
        if on_gpu or self._devices.of_constants is not HOST:
            torch.set_default_device("cuda" if on_gpu else None)
            self._devices.of_constants = self._devices.mark_for("cuda" if on_gpu else "cpu")

    def _legacy_type(self, on_host: Any) -> type:
        """`torch.cuda.FloatTensor` and the like."""
        devices, create = self._devices, self._create

        class Legacy(type):
            def __call__(cls, *args: Any, device: Any = None) -> Any:
                return create(on_host, devices.mark_for(devices.index_of(device)), args, {})

            def __instancecheck__(cls, instance: Any) -> bool:
                is_of_kind = isinstance(instance, on_host)
                return is_of_kind and is_gpu(devices.presumed(mark_of(instance)))

        fields = {"dtype": on_host.dtype, "layout": torch.strided, "is_cuda": True}
        return Legacy(on_host.__name__, (), {"__module__": "torch.cuda", **fields})


def _type_name(kind: Any) -> str:
    if kind is torch.Tensor:
        return torch._C.TensorBase.type(torch.empty(0, device=CPU))
    return kind if isinstance(kind, str) else f"{kind.__module__}.{kind.__name__}"


def _device_of_context() -> torch.device | None:
    if not torch._C._len_torch_function_stack():
        return None
    modes = reversed(_get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, DeviceContext)), None)


def _name_index(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    if type(kwargs.get("device")) is int:
        kwargs["device"] = torch.device("cuda", kwargs["device"])
    return original(*args, **kwargs)


def _on_host(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    set_mark(result, HOST if asker_sees_gpu() else None)
    return result
