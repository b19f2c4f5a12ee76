"""Lets a call of one of the user's plain functions be exported like that of a module."""

from __future__ import annotations

import inspect
import types
from typing import Any

import torch
from torch import nn

from shardlens.jobs.export.pytrees import tensors_within
from shardlens.jobs.export.subject import Subject, Surroundings

_NOT_CALLABLE_BY_NAMES = (
    inspect.CO_VARARGS
    | inspect.CO_VARKEYWORDS
    | inspect.CO_GENERATOR
    | inspect.CO_COROUTINE
    | inspect.CO_ASYNC_GENERATOR
)


class Entry:
    """A call of a function, as it began."""

    def __init__(self, frame: types.FrameType) -> None:
        self.frame = frame
        self.variables = dict(frame.f_locals)
        self.surroundings: Surroundings | None = None
        self.caller = -1

    def as_subject(self) -> Subject | None:
        code = self.frame.f_code
        if code.co_flags & _NOT_CALLABLE_BY_NAMES or code.co_posonlyargcount:
            return None
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        arguments = {name: self.variables[name] for name in names}
        inputs = {name: value for name, value in arguments.items() if tensors_within(value)}
        outside = {name: self.frame.f_globals.get(name) for name in code.co_names}
        outside |= {name: self.variables.get(name) for name in code.co_freevars}
        captured = {
            name: value
            for name, value in outside.items()
            if isinstance(value, torch.Tensor) and value.requires_grad
        }
        module = type(code.co_name, (FunctionModule,), {})(self, arguments, inputs, captured)
        for name, value in (outside | arguments).items():
            members = vars(value).items() if name == "self" and hasattr(value, "__dict__") else ()
            for key, member in [(name, value)] if isinstance(value, nn.Module) else members:
                if isinstance(member, nn.Module) and not hasattr(module, key):
                    module.add_module(key, member)
        values = (*inputs.values(), *captured.values())
        return Subject(module, values, {}, self.surroundings or Surroundings.now(), self.caller)

    def function(self, replacements: dict[str, Any]) -> Any:
        """The function again, with other values for some of its global and enclosing variables."""
        code, scope = self.frame.f_code, self.frame.f_globals
        known = self.variables | replacements
        cells = tuple(types.CellType(known.get(name)) for name in code.co_freevars)
        scope = scope | replacements if replacements else scope
        return types.FunctionType(code, scope, closure=cells)


class FunctionModule(nn.Module):
    """Its inputs are the arguments that hold tensors, then the trained tensors that it captures."""

    def __init__(
        self,
        entry: Entry,
        arguments: dict[str, Any],
        inputs: dict[str, Any],
        captured: dict[str, Any],
    ) -> None:
        super().__init__()
        self.input_names = [*inputs, *captured]
        self.captured_names = list(captured)
        self._entry = entry
        self._function = entry.function({})
        self._constants = {name: value for name, value in arguments.items() if name not in inputs}

    def forward(self, *values: Any) -> Any:
        inputs = {name: values[index] for index, name in enumerate(self.input_names)}
        function = self._function
        if self.captured_names:
            function = self._entry.function(
                {name: inputs.pop(name) for name in self.captured_names}
            )
        return function(**self._constants, **inputs)
