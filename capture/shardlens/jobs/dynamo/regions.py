"""Puts the script's model under Dynamo: what the script compiles, and what it does not yet."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from types import CodeType
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from shardlens.patching import events
from shardlens.record.modules import forward_code
from shardlens.record.session import Session
from shardlens.script.compiler import redirect_compile
from shardlens.tensors.operators import tensors_in


class CompiledRegions:
    """Graphs run as Dynamo captured them, with no compiler behind it, and a break never raises."""

    def __init__(self, session: Session) -> None:
        self._simulation = session.simulation
        self._compile = torch.compile
        self._plain_call = nn.Module._call_impl
        self._asked: dict[tuple[str, int], bool] = {}
        self._has_own_code: dict[type, bool] = {}
        redirect_compile(session.simulation.patches, self._compile_for_script)
        events.module_call.subscribe(session.simulation.patches, self._call_root)

    def classify(self, stack: Iterable[CodeType]) -> dict[str, bool]:
        """Whether the script itself compiles any code on a stack, and with `fullgraph`."""
        found = [self._asked[key] for code in stack if (key := _key(code)) in self._asked]
        return {"compiled": bool(found), "fullgraph": any(found)}

    def _compile_for_script(self, model: Any, options: dict[str, Any]) -> Any:
        module = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
        function = getattr(model, "__func__", None)
        is_module_call = module is model or function is nn.Module._call_impl
        if isinstance(module, nn.Module) and is_module_call:
            entry = getattr(type(module), "forward", module)
            model = model if module is model else self._plain_call.__get__(module)
        else:
            entry = getattr(model, "func", model)
        if code := getattr(inspect.unwrap(entry), "__code__", None):
            self._asked[_key(code)] = bool(options.get("fullgraph"))
        compiled = self._compile(model, backend="eager", dynamic=options.get("dynamic"))
        if isinstance(compiled, nn.Module | type):
            return compiled

        @functools.wraps(compiled)
        def call(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling():
                return compiled(*args, **kwargs)
            with events.module_call.unhooked():
                return compiled(*args, **kwargs)

        return call

    def _call_root(self, _: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        call = self._plain_call.__get__(module)
        if self._should_compile(module):
            call = self._compile(call, backend="eager")
        with events.module_call.unhooked():
            result = call(*args, **kwargs)
        outputs = tensors_in(tree_leaves(result))
        if outputs and not any(tensor.requires_grad for tensor in outputs):
            self._simulation.steps.inferences.append(id(module))
        return result

    def _should_compile(self, root: nn.Module) -> bool:
        """Where the script has chosen what to compile, the rest is meant to run eagerly."""
        modules = list(root.modules())
        if any(isinstance(m, OptimizedModule) or m._compiled_call_impl for m in modules):
            return False
        in_backward = torch._C._current_graph_task_id() != -1
        return not in_backward and any(self._is_users(type(module)) for module in modules)

    def _is_users(self, kind: type[nn.Module]) -> bool:
        if kind not in self._has_own_code:
            code = forward_code(kind)
            self._has_own_code[kind] = bool(
                code and self._simulation.code.path_of(code.co_filename)
            )
        return self._has_own_code[kind]


def _key(code: CodeType) -> tuple[str, int]:
    """The same for a function and for the code that Dynamo puts in its place."""
    return code.co_filename, code.co_firstlineno
