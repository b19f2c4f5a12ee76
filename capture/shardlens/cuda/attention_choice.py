"""Which kernel `scaled_dot_product_attention` would take on the simulated GPU."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_CUDNN_FIRST = (
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
    SDPBackend.OVERRIDEABLE,
)
_CUDNN_IS_PREFERRED_ABOVE = 91500
_HOPPER_AND_BLACKWELL = range(90, 110)


class Attention(NamedTuple):
    """A call, with the checks that CUDA's kernels make of it."""

    query: Tensor
    key: Tensor
    value: Tensor
    mask: Tensor | None
    dropout: float
    causal: bool
    grouped: bool

    def choose(self) -> SDPBackend:
        """Limits that differ between GPUs and releases move the choice on, but are no error."""
        enabled = _enabled_in_order()
        possible = [backend for backend in enabled if self._is_possible(backend)]
        if not possible:
            names = ", ".join(backend.name for backend in enabled) or "none"
            raise RuntimeError(
                f"No available kernel for attention on a {self.query.ndim}-D {self.query.dtype} "
                f"query{' with a mask' * (self.mask is not None)}; enabled: {names}"
            )
        return next(filter(self._suits, possible), possible[0])

    def _is_possible(self, backend: SDPBackend) -> bool:
        if backend == SDPBackend.MATH:
            return True
        if not self.query.ndim == self.key.ndim == self.value.ndim == 4:
            return False
        if backend == SDPBackend.EFFICIENT_ATTENTION:
            return self.query.dtype != torch.float64
        takes_mask = backend == SDPBackend.CUDNN_ATTENTION
        return self.query.dtype.itemsize <= 2 and (takes_mask or self.mask is None)

    def _suits(self, backend: SDPBackend) -> bool:
        if backend == SDPBackend.MATH:
            return True
        batch, heads, queries, width = self.query.shape
        keys, value_width = self.key.shape[2], self.value.shape[3]
        same_heads = heads == self.key.shape[1] == self.value.shape[1]
        if not (batch == self.key.shape[0] == self.value.shape[0] and queries and keys):
            return False
        if not (same_heads or self.grouped):
            return False
        if backend == SDPBackend.FLASH_ATTENTION:
            return width == value_width <= 256 and (queries == keys or not self.causal)
        alignment = 16 // self.query.dtype.itemsize
        if width % alignment or value_width % alignment:
            return False
        if backend == SDPBackend.EFFICIENT_ATTENTION:
            return same_heads or _efficient_takes_groups()
        return (
            (max(width, value_width) <= 128 or (width, value_width) in ((192, 128), (256, 256)))
            and keys != 1
            and (self.dropout * 16).is_integer()
            and not (self.mask is not None and self.mask.requires_grad)
            and not torch.are_deterministic_algorithms_enabled()
        )


def set_default_order(capability: int) -> None:
    is_suited = cudnn_version() > _CUDNN_IS_PREFERRED_ABOVE and capability in _HOPPER_AND_BLACKWELL
    if is_suited and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        torch._C._set_sdp_priority_order(list(map(int, _CUDNN_FIRST)))


@functools.cache
def cudnn_version() -> int:
    """Of the one that is installed with this torch. 0 for a build without CUDA."""
    cudnn = getattr(torch._C, "_cudnn", None)
    return cudnn.getVersionInt() if cudnn else 0


def _enabled_in_order() -> list[SDPBackend]:
    flags = torch.backends.cuda
    enabled = {
        SDPBackend.CUDNN_ATTENTION: flags.cudnn_sdp_enabled(),
        SDPBackend.FLASH_ATTENTION: flags.flash_sdp_enabled(),
        SDPBackend.EFFICIENT_ATTENTION: flags.mem_efficient_sdp_enabled(),
        SDPBackend.MATH: flags.math_sdp_enabled(),
    }
    order = map(SDPBackend, torch._C._get_sdp_priority_order())
    return [backend for backend in order if enabled.get(backend)]


@functools.cache
def _efficient_takes_groups() -> bool:
    """Nothing but its documentation tells."""
    words = (torch.nn.functional.scaled_dot_product_attention.__doc__ or "").split()
    return "Memory-efficient attention also supports GQA" in " ".join(words)
