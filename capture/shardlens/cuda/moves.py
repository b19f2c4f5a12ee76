"""Moves tensors and storages between devices: `to`, `cuda`, `cpu`, pinning, saving and loading."""

from __future__ import annotations

from typing import Any

import torch

from shardlens.cuda import marks
from shardlens.cuda.devices import Devices, disguised, is_disguised
from shardlens.cuda.marks import HOST, PINNED, Mark, is_gpu, is_host, mark_of
from shardlens.cuda.viewers import asker_sees_gpu, is_asked_by_worker
from shardlens.patching.patches import Function, Patches
from shardlens.tensors.shape_only import Arena, Layout

_MODES = torch._C._TorchDispatchModeKey
_DEVICE_SPELLINGS = (torch.device, str, int)
_UNKNOWN_LOCATION = "unknown"
_to = torch._C.TensorBase.to


def is_tracing() -> bool:
    """A traced graph has no moves in it, since all of its tensors are on the CPU."""
    active = torch._C._get_dispatch_mode
    return torch.compiler.is_dynamo_compiling() or any(
        active(key) is not None for key in (_MODES.FAKE, _MODES.PROXY, _MODES.FUNCTIONAL)
    )


class Moves:
    def __init__(self, devices: Devices, arena: Arena) -> None:
        self._devices = devices
        self._arena = arena

    def install(self, patches: Patches) -> None:
        patches.wrap("torch:Tensor.to", self._to)
        patches.wrap("torch:Tensor.cuda", self._cuda)
        patches.wrap("torch._C._nn:_parse_to", self._parse)
        patches.wrap("torch.serialization:default_restore_location", self._restore)
        if self._devices.is_simulated:
            patches.wrap("torch:Tensor.cpu", self._cpu)
            patches.wrap("torch:Tensor.type_as", self._type_as)
            patches.wrap("torch:Tensor.pin_memory", self._pin)
            patches.wrap("torch.serialization:location_tag", self._tag)
            patches.wrap("torch.serialization:_get_restore_location", _restoring_to_host)
            patches.wrap("torch:UntypedStorage.clone", _clone_storage)
            patches.wrap("torch:UntypedStorage.cuda", self._storage_to_gpu)
            patches.wrap("torch:UntypedStorage.pin_memory", _pin_storage)
        # A lazy parameter knows the methods that it allows by identity.
        patched = [torch.Tensor.to, torch.Tensor.cuda, torch.Tensor.cpu]
        lazy = "torch.nn.parameter:UninitializedTensorMixin._allowed_methods"
        patches.replace(lazy, lambda allowed: [*allowed, *patched])

    def destination(self, tensor: torch.Tensor, device: Any) -> Mark | None:
        """Where the tensor is to be copied for `device`; None if it is taken to be there."""
        target = self._devices.mark_for(device)
        if target is HOST and not (is_disguised(device) or asker_sees_gpu()):
            return None
        source = mark_of(tensor)
        if is_host(target):
            is_there = is_host(self._devices.presumed(source))
            return None if is_there and target is not PINNED else target
        return None if source is None or source is target else target

    def _to(self, original: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        devices = self._devices
        if args and type(args[0]) in _DEVICE_SPELLINGS:
            device, args = args[0], args[1:]
        elif kwargs.get("device") is not None:
            device = kwargs.pop("device")
        elif devices.is_simulated and (like := _like(args, kwargs)) is not None:
            if like.is_meta or tensor.is_meta or is_tracing():
                return original(tensor, *args, **kwargs)
            kwargs = {name: v for name, v in kwargs.items() if v is not like}
            device, args = _unpinned(devices.presumed(mark_of(like))), (like.dtype, *args[1:])
        else:
            return original(tensor, *args, **kwargs)
        is_marked = devices.is_simulated and not is_tracing() and not tensor.is_meta
        if not is_marked or devices.mark_for(device) is None:
            return original(tensor, devices.really(device), *args, **kwargs)
        target = self.destination(tensor, device)
        if target is None:
            return original(tensor, None, *args, **kwargs)
        if target is HOST and (kwargs.get("non_blocking") or (args[1:] and args[1])):
            target = PINNED
        return self._copy_to(target, tensor, args, kwargs)

    def _copy_to(self, target: Mark, tensor: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        storage = marks.storage_under(tensor)
        is_recorded = torch._C._len_torch_dispatch_stack() or type(tensor) is not torch.Tensor
        if not is_recorded and storage is not None and self._arena.holds(storage):
            # In another thread, a true copy would fill all the memory that it only claims.
            result = self._arena.tensor(Layout.of(_to(_to(tensor, "meta"), None, *args, **kwargs)))
        else:
            result = _to(tensor, disguised(target), *args, **kwargs)
        marks.set_mark(result, target)
        if result.grad_fn is not None and (source := mark_of(tensor)) is not None:
            back = _unpinned(source)
            result.grad_fn.register_hook(lambda found, _: (_moved(found[0], back),))
        return result

    def _cuda(
        self,
        _: Function,
        tensor: Any,
        /,
        device: Any = None,
        non_blocking: bool = False,
        **kwargs: Any,
    ) -> Any:
        if isinstance(device, str | torch.device) and torch.device(device).type != "cuda":
            raise RuntimeError("Invalid device, must be cuda device")
        return tensor.to("cuda" if device is None else device, non_blocking=non_blocking, **kwargs)

    def _cpu(self, original: Function, tensor: Any, /, *args: Any, **kwargs: Any) -> Any:
        if args or tensor.is_meta or is_tracing() or is_asked_by_worker():
            return original(tensor, *args, **kwargs)
        return tensor.to(disguised(HOST), **kwargs)

    def _type_as(self, original: Function, tensor: Any, /, other: Any) -> Any:
        is_marked = isinstance(other, torch.Tensor) and not is_tracing()
        is_elsewhere = is_marked and mark_of(tensor) != mark_of(other)
        return tensor.to(other) if is_elsewhere else original(tensor, other)

    def _pin(self, _: Function, tensor: Any, /, device: Any = None) -> Any:
        mark = mark_of(tensor)
        if is_gpu(mark):
            kind = torch._C.TensorBase.type(tensor).replace("torch.", "torch.cuda.")
            raise RuntimeError(f"cannot pin '{kind}' only dense CPU tensors can be pinned")
        return tensor if mark is PINNED or is_tracing() else self._copy_to(PINNED, tensor, (), {})

    def _parse(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """`Module.to` hands the device on to each tensor."""
        if "device" in kwargs:
            kwargs["device"] = self._devices.map_index(kwargs["device"])
        device, *rest = original(*map(self._devices.map_index, args), **kwargs)
        like = _like(args, kwargs)
        if like is not None and self._devices.is_simulated and not like.is_meta:
            device = self._devices.presumed(mark_of(like))
        return device, *rest

    def _tag(self, original: Function, storage: Any) -> str:
        location = original(storage)
        mark = getattr(getattr(storage, "_untyped_storage", storage), marks.ATTRIBUTE, None)
        if location != "cpu" or not self._devices.has_gpu_tensors:
            return location
        return _UNKNOWN_LOCATION if mark is None else str(mark)

    def _restore(self, original: Function, storage: Any, location: str) -> Any:
        devices = self._devices
        if location == _UNKNOWN_LOCATION:
            setattr(storage, marks.ATTRIBUTE, None)
            return storage
        restored = original(storage, str(devices.really(location)))
        if devices.is_simulated:
            marks.mark_storage(restored, devices.mark_for(location))
        return restored

    def _storage_to_gpu(
        self, _: Function, storage: Any, /, device: Any = None, non_blocking: bool = False
    ) -> Any:
        return _storage_on(self._devices.mark_for(self._devices.index_of(device)), storage)


def _like(args: Any, kwargs: dict[str, Any]) -> torch.Tensor | None:
    """The tensor whose device and dtype a call of `to` asks for."""
    given = args[0] if args else kwargs.get("tensor", kwargs.get("other"))
    return given if isinstance(given, torch.Tensor) else None


def _unpinned(mark: Mark) -> torch.device:
    """The device to move to, in order to be beside a tensor with this mark."""
    return disguised(HOST if mark is PINNED else mark)


def _moved(gradient: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    return None if gradient is None else gradient.to(device)


def _restoring_to_host(original: Function, map_location: Any) -> Function:
    """A function that is given as `map_location` may return the storage as it was read."""
    restore = original(map_location)

    def restore_and_mark(storage: Any, location: str) -> Any:
        restored = restore(storage, location)
        marks.mark_storage(getattr(restored, "_untyped_storage", restored), HOST)
        return restored

    return restore_and_mark


def _storage_on(mark: Mark | None, storage: Any) -> Any:
    """One without a mark has just been read from a file."""
    marks.mark_storage(storage, mark)
    return storage if getattr(storage, marks.ATTRIBUTE) is mark else _copy_storage(storage, mark)


def _pin_storage(_: Function, storage: Any, /, device: Any = None) -> Any:
    return _storage_on(PINNED, storage)


def _clone_storage(_: Function, storage: Any) -> Any:
    mark = getattr(storage, marks.ATTRIBUTE, None)
    return _copy_storage(storage, HOST if mark is PINNED else mark)


def _copy_storage(storage: Any, mark: Mark | None) -> Any:
    copy = type(storage)(storage.nbytes(), device=storage.device)
    marks.mark_storage(copy, mark)
    return copy.copy_(storage)
