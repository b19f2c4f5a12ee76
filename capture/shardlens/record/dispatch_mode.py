"""The dispatch mode, which sees an op on DTensors before DTensor does, and then its local ops."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

_push_mode = torch._C._push_on_torch_dispatch_stack
_pop_mode = torch._C._pop_torch_dispatch_stack


class DispatchMode(TorchDispatchMode):
    """If `descending` is set, a subclass's handler must clear it and decline the op."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.descending = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, Dynamo silently gives up under a dispatch mode."""
        return True

    def run_inside(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Calls a function from within the mode's handler, with the mode active again."""
        _push_mode(self)
        try:
            return function(*args, **kwargs)
        finally:
            _pop_mode(None)

    def descend(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Dispatches the op a second time and declines it then, which lets DTensor take it."""
        self.descending = True
        try:
            return self.run_inside(function, args, kwargs)
        finally:
            self.descending = False
