"""The handle that an in-place collective returns."""

from __future__ import annotations

from typing import Any

import torch
from torch._C._distributed_c10d import _create_work_from_future


def completed_work(tensors: list[torch.Tensor]) -> Any:
    """The fake group's own handle has no result, and DDP's hooks read one."""
    future = torch.futures.Future()
    future.set_result(tensors)
    return _create_work_from_future(future).boxed()
