"""Puts what the script wants on a GPU on the CPU."""

from __future__ import annotations

import inspect
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from shardlens.patching.callers import calling_file, calling_frame
from shardlens.patching.patches import Function, Patches
from shardlens.script.user_code import UserCode

CPU = torch.device("cpu")
_FACTORIES = "empty zeros ones full rand randn randint randperm arange linspace eye"


class Devices:
    """Maps devices, and remembers whether the script asked for CUDA.

    Factories need no patch: with CUDA's initialisation out of the way their `device` reaches the
    dispatch mode, which calls `rewrite`. What is patched here touches the driver before that.
    """

    def __init__(self, local_rank: int, target: torch.device, on_cuda: Callable[[], None]) -> None:
        """`target` takes the place of every GPU; `on_cuda` runs when one is first asked for."""
        self.wants_cuda = False
        self.current = local_rank
        self.stream = 0
        """The current stream. 0 is the default one."""
        self.pretended_at: set[tuple[str, int]] = set()
        """The files and lines that were told that a tensor is on CUDA."""
        self._target = target
        self._on_cuda = on_cuda

    def ask_for_cuda(self) -> None:
        if not self.wants_cuda:
            self.wants_cuda = True
            self._on_cuda()

    def is_on_gpu(self, tensor: torch.Tensor) -> bool:
        """Also true where it cannot be known, if the script uses CUDA."""
        return self.wants_cuda and not tensor.is_meta

    def map(self, value: Any) -> Any:
        """Returns the target for a spelling of a CUDA device, and anything else as it is."""
        if isinstance(value, torch.device):
            is_cuda = value.type == "cuda"
        else:
            is_cuda = isinstance(value, str) and value.partition(":")[0] == "cuda"
        if not is_cuda:
            return value
        self.ask_for_cuda()
        return self._target

    def map_index(self, value: Any) -> Any:
        """As `map`, where a bare number means a GPU too."""
        return self.map("cuda" if type(value) is int else value)

    def rewrite(self, kwargs: dict[str, Any]) -> None:
        """Changes an operator's keyword arguments in place."""
        if "device" in kwargs:
            kwargs["device"] = self.map(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False

    def rewriting(self) -> TorchFunctionMode:
        """For code that runs outside the run's dispatch mode."""
        return _RewritingMode(self)

    def install(self, patches: Patches, code: UserCode) -> None:
        # The `torch.device` context recognises factories by identity, and lists them on first use.
        torch.utils._device._device_constructors()
        for name in ("tensor", "as_tensor", "asarray", "sparse_coo_tensor"):
            patches.wrap(torch, name, self._create)
        patches.wrap(torch.Tensor, "new_tensor", self._create)
        patches.wrap(torch.Tensor, "_make_wrapper_subclass", self._create)
        patches.wrap(torch.Tensor, "to", self._move)
        patches.wrap(torch._C._nn, "_parse_to", self._move)
        patches.set(torch.Tensor, "cuda", lambda tensor, *_, **__: tensor.to("cuda"))
        # A lazy parameter knows the methods that it allows by identity.
        lazy = torch.nn.parameter.UninitializedTensorMixin
        patches.set(lazy, "_allowed_methods", [*lazy._allowed_methods, torch.Tensor.to])
        patches.wrap(torch.utils._device.DeviceContext, "__init__", self._call_mapped)
        if self._target != CPU:
            patches.wrap(torch.cuda, "set_device", lambda original, _: original(self._target))
            return
        patches.set(torch.cuda, "_lazy_init", lambda: None)
        if not torch.backends.cuda.is_built():
            # Such a torch does not know what kind of device a bare number means.
            for name in _FACTORIES.split():
                patches.wrap(torch, name, self._name_index)
        patches.wrap(threading.Thread, "_bootstrap_inner", self._run_thread)
        patches.set(torch.Tensor, "pin_memory", lambda tensor, *_, **__: tensor)
        patches.wrap(DeviceMesh, "__init__", self._create_mesh)
        patches.wrap(DistributedDataParallel, "__init__", self._create_ddp)
        patches.wrap(torch.nn.parallel.distributed, "_to_kwargs", _leave_in_place)
        patches.wrap(FullyShardedDataParallel, "__init__", self._create_fsdp)
        patches.wrap(torch.serialization, "default_restore_location", self._restore)
        patches.wrap(FakeTensorMode, "dispatch", self._dispatch_fake)
        patches.set(torch, "Generator", self._generator_class())
        self._pretend_to_user(patches, code)
        with patches.feature("`is_cuda` in compiled code"):
            self._pretend_to_dynamo(patches, code)

    def _create(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = self.map_index(kwargs["device"])
        kwargs.pop("pin_memory", None)
        return original(*args, **kwargs)

    def _name_index(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        if type(kwargs.get("device")) is int:
            kwargs["device"] = torch.device("cuda", kwargs["device"])
        return original(*args, **kwargs)

    def _run_thread(self, original: Function, thread: threading.Thread) -> None:
        """The run's dispatch mode is the main thread's, and data is often pinned in another."""
        with self.rewriting():
            original(thread)

    def _move(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return self._create(original, *map(self.map_index, args), **kwargs)

    def _call_mapped(self, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return original(*map(self.map, args), **{k: self.map(v) for k, v in kwargs.items()})

    def _restore(self, original: Function, storage: Any, location: str) -> Any:
        return original(storage, str(self.map(location)))

    def _create_mesh(
        self, original: Function, mesh: Any, /, device_type: str, *args: Any, **kwargs: Any
    ) -> None:
        device_type = "cpu" if self.map(device_type) is self._target else device_type
        original(mesh, device_type, *args, **kwargs)

    def _create_ddp(self, original: Function, ddp: Any, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(ddp, *args, **kwargs).arguments
        devices = given.pop("device_ids", None) or ()
        on_gpu = [self.map_index(device) is self._target for device in devices]
        given.pop("output_device", None)
        original(**given)
        if any(on_gpu):
            ddp.device_ids = [self.current]

    def _create_fsdp(self, original: Function, fsdp: Any, /, *args: Any, **kwargs: Any) -> None:
        given = inspect.signature(original).bind(fsdp, *args, **kwargs).arguments
        self.map_index(given.get("device_id"))
        with Patches() as on_gpu:
            checks = sys.modules.get("torch.distributed.fsdp._init_utils")
            on_gpu.wrap(checks, "_check_module_states_for_sync_module_states", lambda *_: None)
            original(**given | {"device_id": CPU})

    def _dispatch_fake(
        self, original: Function, mode: Any, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Tracers switch the run's own dispatch mode off."""
        if kwargs:
            self.rewrite(kwargs)
        return original(mode, op, types, args, kwargs or {})

    def _generator_class(self) -> type:
        real = torch.Generator
        devices = self

        class AnyGenerator(type):
            def __instancecheck__(cls, instance: Any) -> bool:
                return isinstance(instance, real)

        class Generator(metaclass=AnyGenerator):
            def __new__(cls, device: Any = "cpu") -> Any:
                return real(devices.map_index(device))

        return Generator

    def _pretend_to_user(self, patches: Patches, code: UserCode) -> None:
        """The user's `is_cuda` branches go the way they would on the cluster.

        Libraries see the truth, or they would reach for kernels that cannot run here.
        """
        real_device = torch._C.TensorBase.device.__get__
        # These refuse anything else, and their CUDA code is simulated.
        insisting = {torch.nn.modules.batchnorm.__file__}

        def device(tensor: torch.Tensor) -> torch.device:
            found = real_device(tensor)
            if self.wants_cuda and found == CPU:
                frame = calling_frame()
                caller = frame.f_code.co_filename
                if caller in insisting or code.path_of(caller):
                    self.pretended_at.add((caller, frame.f_lineno))
                    return torch.device("cuda", self.current)
            return found

        def index(original: Function, tensor: torch.Tensor) -> int:
            return self.current if device(tensor).type == "cuda" else original(tensor)

        def default_device(original: Function) -> torch.device:
            is_set = torch.utils._device.CURRENT_DEVICE == CPU
            if is_set and self.wants_cuda and code.path_of(calling_file()):
                return torch.device("cuda", self.current)
            return original()

        def device_type(mesh: Any) -> str:
            if torch.compiler.is_dynamo_compiling() or not self.wants_cuda:
                return real_type(mesh)
            return "cuda" if code.path_of(calling_file()) else real_type(mesh)

        real_type = DeviceMesh.device_type.fget
        patches.set(DeviceMesh, "device_type", property(device_type))
        patches.wrap(torch, "get_default_device", default_device)
        patches.wrap(torch.Tensor, "get_device", index)
        patches.set(torch.Tensor, "is_pinned", lambda *_: bool(code.path_of(calling_file())))
        patches.set(torch.Tensor, "device", _Pretending(device))
        patches.set(torch.Tensor, "is_cuda", property(lambda tensor: device(tensor).type == "cuda"))

    def _pretend_to_dynamo(self, patches: Patches, code: UserCode) -> None:
        """It answers from its own notes on a tensor, without asking the tensor."""
        from torch._dynamo.variables import ConstantVariable, TensorVariable

        def pretend(name: str, answer: Callable[[], Any]) -> None:
            def read(original: Function, tensor: Any, translator: Any) -> Any:
                by_user = code.path_of(translator.f_code.co_filename)
                if self.wants_cuda and tensor.device == CPU and by_user:
                    return ConstantVariable.create(answer())
                return original(tensor, translator)

            patches.wrap(TensorVariable, f"method_attr_{name}", read)

        pretend("device", lambda: torch.device("cuda", self.current))
        pretend("is_cuda", lambda: True)


def _leave_in_place(original: Function, args: Any, kwargs: Any, _: Any, /, *rest: Any) -> Any:
    """DDP would copy its inputs to a CPU with the GPU's index."""
    return original(args, kwargs, CPU, *rest)


class _Pretending(property):
    """Subclasses of `Tensor` recognise the real descriptor, so the class still shows that."""

    def __get__(self, tensor: Any, owner: type | None = None) -> Any:
        return torch._C.TensorBase.device if tensor is None else super().__get__(tensor, owner)


class _RewritingMode(TorchFunctionMode):
    def __init__(self, devices: Devices) -> None:
        super().__init__()
        self._devices = devices

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if kwargs:
            self._devices.rewrite(kwargs)
        return function(*args, **kwargs or {})
