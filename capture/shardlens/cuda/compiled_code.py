"""Lets Dynamo trace the simulated `torch.cuda` where it would trace the real one."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh

from shardlens.cuda.streams import Event, Stream
from shardlens.cuda.viewers import is_shown_cuda
from shardlens.patching import resolution
from shardlens.patching.callers import traced_or_calling_file
from shardlens.patching.patches import Function, Patches

_VARIABLES = "torch._dynamo.variables"


def show_gpu_to_dynamo(patches: Patches, properties: type) -> None:
    """Call when `torch.cuda` is patched. `properties` is the class that describes a GPU."""
    torch.compiler.assume_constant_result(traced_or_calling_file)
    _fold_constants(properties)
    patches.wrap(f"{_VARIABLES}.torch:TorchInGraphFunctionVariable._get_handlers", _handlers)
    classes = f"{_VARIABLES}.user_defined:UserDefinedClassVariable"
    patches.wrap(f"{classes}._in_graph_classes", _classes)
    patches.wrap(f"{classes}.call_function", _construct)
    patches.wrap(f"{_VARIABLES}.tensor:TensorVariable.call_method", _call_method)
    patches.wrap("torch._guards:Guard.create", _create_guard)


def _fold_constants(properties: type) -> None:
    """It takes the answers of some real functions for constants, and knows those by identity."""
    types = "torch._dynamo.utils:common_constant_types"
    if resolution.exists(types) and resolution.exists(
        f"{_VARIABLES}.torch:constant_fold_functions"
    ):
        torch._dynamo.utils.common_constant_types.add(properties)
        folded = torch._dynamo.variables.torch.constant_fold_functions
        for api in (torch.cuda, torch.accelerator):
            for function in filter(inspect.isfunction, vars(api).values()):
                if inspect.unwrap(function) in folded:
                    folded[function] = None
        # Dynamo would put this call into its graph, where a tracer may run it and find no GPU.
        folded[torch.cuda.get_device_capability] = None


def _handlers(original: Function) -> dict[Function, Function]:
    """Dynamo's own would look for a real stream, and put a real wait into the graph."""
    handlers: dict[Function, Function] = original()
    for api in (torch.cuda, torch.accelerator):
        for function, handler in ((api.current_stream, _CURRENT), (api.synchronize, _NOTHING)):
            if function in handlers:
                handlers[function] = handler
    return handlers


def _tracing(function: Function) -> Function:
    def handle(_: Any, translator: Any, /, *args: Any, **kwargs: Any) -> Any:
        traced = torch._dynamo.variables.UserFunctionVariable(function)
        return traced.call_function(translator, [], {})

    return handle


_CURRENT = _tracing(lambda: Stream.owner.current)
_NEW_STREAM = _tracing(lambda: Stream())
_NEW_EVENT = _tracing(lambda: Event())
_NOTHING = _tracing(lambda: None)


def _call_method(
    original: Function, tensor: Any, translator: Any, name: str, /, *args: Any, **kwargs: Any
) -> Any:
    if name == "record_stream":
        return _NOTHING(tensor, translator)
    return original(tensor, translator, name, *args, **kwargs)


def _classes(original: Function) -> set[type]:
    """Those whose instances are nodes of a graph."""
    classes: set[type] = original()
    return classes - {Stream, Event}


def _construct(original: Function, kind: Any, translator: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo would ask the driver for a `torch.Stream` or a `torch.Event`."""
    create = {torch.Stream: _NEW_STREAM, torch.Event: _NEW_EVENT}.get(kind.value)
    if create and is_shown_cuda(Stream.owner.devices.wants_cuda, translator.f_code.co_filename):
        return create(kind, translator)
    return original(kind, translator, *args, **kwargs)


def _create_guard(original: Function, guard: Any, builder: Any) -> Any:
    """A mesh's `device_type` depends on who asks, so a guard on it would never hold."""
    source = guard.originating_source
    is_named = getattr(source, "member", None) == "device_type"
    if is_named and isinstance(builder.get(source.base), DeviceMesh):
        return None
    return original(guard, builder)
