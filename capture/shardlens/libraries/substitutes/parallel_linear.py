"""Transformer Engine's linear layers, with their tensor and sequence parallelism."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from shardlens.libraries.substitutes.norms import normalize
from shardlens.patching.limit import SimulationLimit

_GELU = functools.partial(F.gelu, approximate="tanh")
_ACTIVATIONS: dict[str, Any] = {"gelu": _GELU, "relu": F.relu, "silu": F.silu}
_ACTIVATIONS["srelu"] = lambda x: F.relu(x).square()
_GATED = {"geglu": _GELU, "reglu": F.relu, "swiglu": F.silu}
# These change how the kernels run, and no result.
_TUNING = ("ub_", "name", "seq_length", "micro_batch_size", "get_rng_state_tracker", "rng_tracker")


def refuse_options(layer: object, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if (isinstance(value, Tensor) or value) and not name.startswith(_TUNING):
            raise SimulationLimit(
                f"the substitute for Transformer Engine's `{type(layer).__name__}` has no `{name}`",
                "give the target `args` with which the script leaves this option out",
            )


class Product:
    """How one weight of a layer is sharded. The layer holds the parameters, under its own names."""

    def __init__(
        self,
        mode: str | None,
        *,
        tp_group: Any = None,
        tp_size: int = 1,
        sequence_parallel: bool = False,
        params_dtype: Any = None,
        device: Any = "cuda",
    ) -> None:
        self.group = tp_group
        self.size = tp_size if tp_group is None else dist.get_world_size(tp_group)
        self.mode = mode if self.size > 1 else None
        self.splits_sequence = sequence_parallel
        self.place = {"dtype": params_dtype, "device": device}

    def parameters(self, inputs: int, outputs: int, bias: bool, initialize: Any) -> tuple[Any, Any]:
        inputs //= self.size if self.mode == "row" else 1
        outputs //= self.size if self.mode == "column" else 1
        weight = nn.Parameter(torch.empty(outputs, inputs, **self.place))
        (initialize or functools.partial(nn.init.normal_, std=0.023))(weight)
        return weight, nn.Parameter(torch.zeros(outputs, **self.place)) if bias else None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.mode == "column":
            x = _Exchange.apply(
                x, self, *((_gather, _scatter) if self.splits_sequence else (None, _sum))
            )
        if self.mode != "row":
            return F.linear(x, weight, bias)
        ways = (_scatter, _gather) if self.splits_sequence else (_sum, None)
        result = _Exchange.apply(F.linear(x, weight), self, *ways)
        return result if bias is None else result + bias


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, product: Product, forward: Any, backward: Any) -> Tensor:
        ctx.product, ctx.way_back = product, backward
        return forward(x, product) if forward else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.way_back(gradient, ctx.product) if ctx.way_back else gradient, None, None, None


def _sum(x: Tensor, product: Product) -> Tensor:
    dist.all_reduce(total := x.clone(memory_format=torch.contiguous_format), group=product.group)
    return total


def _gather(x: Tensor, product: Product) -> Tensor:
    whole = x.new_empty(x.shape[0] * product.size, *x.shape[1:])
    dist.all_gather_into_tensor(whole, x.contiguous(), group=product.group)
    return whole


def _scatter(x: Tensor, product: Product) -> Tensor:
    part = x.new_empty(x.shape[0] // product.size, *x.shape[1:])
    dist.reduce_scatter_tensor(part, x.contiguous(), group=product.group)
    return part


SHARDING = ("tp_group", "tp_size", "sequence_parallel", "params_dtype", "device")


def take_sharding(options: dict[str, Any]) -> dict[str, Any]:
    return {name: options.pop(name) for name in SHARDING if name in options}


class Layer(nn.Module):
    def set_tensor_parallel_group(self, group: Any) -> None:
        for module in self.modules():
            for product in (each for each in vars(module).values() if isinstance(each, Product)):
                product.group = group

    def add_norm(self, width: int, place: dict[str, Any], options: dict[str, Any]) -> None:
        self._eps = options.pop("eps", 1e-5)
        self._is_rms = options.pop("normalization", "LayerNorm") == "RMSNorm"
        self._offset = float(options.pop("zero_centered_gamma", False))
        self.layer_norm_weight = nn.Parameter(torch.full([width], 1 - self._offset, **place))
        self.layer_norm_bias = None if self._is_rms else nn.Parameter(torch.zeros(width, **place))

    def normalize(self, x: Tensor) -> Tensor:
        weight = self.layer_norm_weight + 1 if self._offset else self.layer_norm_weight
        return normalize(x, weight, self.layer_norm_bias, self._eps, self._is_rms)


class Linear(Layer):
    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias: bool = True,
        init_method: Any = None,
        parallel_mode: str | None = None,
        return_bias: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self._returns_bias = return_bias
        self._product = Product(parallel_mode, **take_sharding(options))
        if isinstance(self, LayerNormLinear):
            self.add_norm(in_features, self._product.place, options)
        refuse_options(self, options)
        self.weight, self.bias = self._product.parameters(
            in_features, out_features, bias, init_method
        )

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        if self._returns_bias:
            return self._product(inp, self.weight, None), self.bias
        return self._product(inp, self.weight, self.bias)


class LayerNormLinear(Linear):
    def __init__(self, in_features: int, out_features: int, eps: float = 1e-5, **k: Any) -> None:
        super().__init__(in_features, out_features, eps=eps, **k)

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Any:
        return super().forward(self.normalize(inp))


class LayerNormMLP(Layer):
    def __init__(
        self,
        hidden_size: int,
        ffn_hidden_size: int,
        eps: float = 1e-5,
        *,
        bias: bool = True,
        activation: str = "gelu",
        set_parallel_mode: bool = False,
        init_method: Any = None,
        output_layer_init_method: Any = None,
        **options: Any,
    ) -> None:
        super().__init__()
        sharding = take_sharding(options)
        self._up = Product("column" if set_parallel_mode else None, **sharding)
        self._down = Product("row" if set_parallel_mode else None, **sharding)
        self.add_norm(hidden_size, self._up.place, options := options | {"eps": eps})
        is_unknown = activation not in _ACTIVATIONS | _GATED
        refuse_options(self, options | {f"activation={activation}": is_unknown})
        self._activation = activation
        width = ffn_hidden_size * (2 if activation in _GATED else 1)
        self.fc1_weight, self.fc1_bias = self._up.parameters(hidden_size, width, bias, init_method)
        self.fc2_weight, self.fc2_bias = self._down.parameters(
            ffn_hidden_size, hidden_size, bias, output_layer_init_method
        )

    def forward(self, inp: Tensor, is_first_microbatch: bool | None = None) -> Tensor:
        hidden = self._up(self.normalize(inp), self.fc1_weight, self.fc1_bias)
        if self._activation in _GATED:
            gate, hidden = hidden.chunk(2, -1)
            hidden = _GATED[self._activation](gate) * hidden
        else:
            hidden = _ACTIVATIONS[self._activation](hidden)
        return self._down(hidden, self.fc2_weight, self.fc2_bias)
