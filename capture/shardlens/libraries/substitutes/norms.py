"""The fused norms that flash-attn, apex and Transformer Engine each have a form of."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, is_rms: bool
) -> Tensor:
    """The result has the dtype of `x`, whatever the weight's."""
    shape = x.shape[-1:] if weight is None else weight.shape
    weight, bias = (each if each is None else each.to(x.dtype) for each in (weight, bias))
    if not is_rms:
        return F.layer_norm(x, shape, weight, bias, eps).to(x.dtype)
    result = F.rms_norm(x, shape, weight, eps).to(x.dtype)
    return result if bias is None else result + bias


class Norm(nn.Module):
    is_rms = False

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        *,
        zero_centered_gamma: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        self.eps, self.zero_centered_gamma = eps, zero_centered_gamma
        for name, exists in (("weight", True), ("bias", not self.is_rms)):
            parameter = None
            if exists and elementwise_affine:
                parameter = nn.Parameter(torch.empty(normalized_shape, device=device, dtype=dtype))
            self.register_parameter(name, parameter)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, not self.zero_centered_gamma), (self.bias, 0)):
            if parameter is not None:
                nn.init.constant_(parameter, float(value))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight + 1 if self.zero_centered_gamma else self.weight
        return normalize(x, weight, self.bias, self.eps, self.is_rms)


class RMSNorm(Norm):
    is_rms = True
