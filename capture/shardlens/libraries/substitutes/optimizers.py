"""The fused optimizers of apex, DeepSpeed and Transformer Engine. Like those, they copy nothing."""

from __future__ import annotations

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from shardlens.patching.limit import SimulationLimit

_LATE_STEP = 1e9  # The correction of the bias has vanished by then.


def multi_tensor_adam(
    _chunk_size: int,
    _overflow: Any,
    tensors: Sequence[list[Tensor]],
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    adam_w_mode: int,
    bias_correction: int,
    decay: float,
) -> None:
    gradients, parameters, means, squares = tensors[:4]
    count = float(step if bias_correction else _LATE_STEP)
    steps = [parameters[0].new_full((), count, dtype=torch.float32)] * len(parameters)
    if any(g.dtype != p.dtype or m.dtype != p.dtype for g, p, m in zip(*tensors[:3], strict=True)):
        # torch's kernel for the CPU takes one dtype.
        for gradient, parameter, mean, square in zip(*tensors[:4], strict=True):
            wide = [[each.to(mean.dtype)] for each in (gradient, parameter, mean, square)]
            rates = (lr, beta1, beta2, eps, step, adam_w_mode, bias_correction, decay)
            multi_tensor_adam(0, None, wide, *rates)
            parameter.copy_(wide[1][0])
        return
    update = torch._fused_adamw_ if adam_w_mode else torch._fused_adam_
    options = {"lr": float(lr), "beta1": beta1, "beta2": beta2, "weight_decay": decay, "eps": eps}
    update(
        parameters, gradients, means, squares, [], steps, amsgrad=False, maximize=False, **options
    )


def multi_tensor_l2norm(
    _chunk_size: int, _overflow: Any, tensors: Sequence[list[Tensor]], per_tensor: bool = False
) -> tuple[Tensor, Tensor | None]:
    norms = torch.stack([norm.float() for norm in torch._foreach_norm(tensors[0])])
    return norms.norm().reshape(1), norms if per_tensor else None


def multi_tensor_scale(
    _chunk_size: int, _overflow: Any, tensors: Sequence[list[Tensor]], scale: float
) -> None:
    for source, target in zip(*tensors, strict=True):
        (target if source is target else target.copy_(source)).mul_(scale)


class MultiTensorApply:
    available = True

    def __init__(self, chunk_size: int) -> None:
        self.chunk_size = chunk_size

    def __call__(self, op: Any, overflow: Any, tensors: Any, *args: Any) -> Any:
        return op(self.chunk_size, overflow, tensors, *args)


class _SetsGradientsToNone(torch.optim.Optimizer):
    set_grad_none = True

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def _take(self, **states: torch.dtype | None) -> Any:
        """Yields each group, with its gradients, its parameters and the named states."""
        for group in self.param_groups:
            group["step"] = group.get("step", 0) + 1
            parameters = [p for p in group["params"] if p.grad is not None]
            for parameter in (p for p in parameters if not self.state[p]):
                for name, dtype in states.items():
                    self.state[parameter][name] = torch.zeros_like(parameter, dtype=dtype)
            kept = ([self.state[p][name] for p in parameters] for name in states)
            if parameters:
                yield group, [[p.grad for p in parameters], parameters, *kept]


class FusedAdam(_SetsGradientsToNone):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        adam_w_mode: bool = True,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        set_grad_none: bool = True,
        capturable: bool = False,
        **others: Any,
    ) -> None:
        if amsgrad:
            raise RuntimeError("FusedAdam has no AMSGrad")
        for name in (
            name for name, value in others.items() if value not in (False, None, torch.float32)
        ):
            raise SimulationLimit(f"the substitute for FusedAdam has no `{name}`")
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.adam_w_mode, self.set_grad_none = adam_w_mode, set_grad_none

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group, tensors in self._take(exp_avg=torch.float32, exp_avg_sq=torch.float32):
                beta1, beta2 = group["betas"]
                rates = (group["lr"], beta1, beta2, group["eps"], group["step"])
                modes = (self.adam_w_mode, group["bias_correction"], group["weight_decay"])
                multi_tensor_adam(0, None, tensors, *rates, *modes)
        return loss


def _update_by_lamb(tensors: Sequence[list[Tensor]], group: dict[str, Any], shrink: Tensor) -> None:
    beta1, beta2 = group["betas"]
    step = group["step"] if group["bias_correction"] else _LATE_STEP
    for gradient, parameter, mean, square in zip(*tensors, strict=True):
        clipped = gradient.to(mean.dtype) / shrink
        mean.lerp_(clipped, 1 - beta1)
        square.lerp_(clipped.square(), 1 - beta2)
        change = mean / (1 - beta1**step) / ((square / (1 - beta2**step)).sqrt() + group["eps"])
        if group["weight_decay"]:
            change += group["weight_decay"] * parameter
            size, stride = parameter.norm(), change.norm()
            change *= torch.where((size > 0) & (stride > 0), size / stride, 1)
        parameter.sub_(change, alpha=group["lr"])


class FusedLAMB(_SetsGradientsToNone):
    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
        *,
        set_grad_none: bool = True,
        max_grad_norm: float = 1.0,
    ) -> None:
        defaults = {"lr": lr, "bias_correction": bias_correction, "betas": betas, "eps": eps}
        super().__init__(params, defaults | {"weight_decay": weight_decay})
        self.set_grad_none, self._largest = set_grad_none, max_grad_norm

    def step(self, closure: Any = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            groups = list(self._take(exp_avg=None, exp_avg_sq=None))
            gradients = [gradient for _, tensors in groups for gradient in tensors[0]]
            for group, tensors in groups:
                norm = multi_tensor_l2norm(0, None, [gradients])[0][0]
                _update_by_lamb(tensors, group, (norm / self._largest).clamp(min=1))
        return loss


class FusedSGD(torch.optim.SGD):
    def __init__(self, params: Any, *args: Any, set_grad_none: bool = False, **kwargs: Any) -> None:
        kwargs.pop("materialize_master_grads", None)
        super().__init__(params, *args, **kwargs, fused=True)


class _HostAdam:
    """DeepSpeed's `cpu_adam`, without the options that only some processors have."""

    def __init__(self) -> None:
        self._modes: dict[int, bool] = {}

    def create_adam(self, number: int, *settings: Any) -> None:
        self._modes[number] = settings[5]

    def destroy_adam(self, number: int) -> None:
        self._modes.pop(number, None)

    def adam_update(
        self,
        number: int,
        step: int,
        lr: float,
        beta1: float,
        beta2: float,
        eps: float,
        decay: float,
        correction: bool,
        parameter: Tensor,
        gradient: Tensor,
        *states: Tensor,
    ) -> None:
        tensors = [[each] for each in (gradient, parameter, *states)]
        options = (lr, beta1, beta2, eps, step, self._modes[number], correction, decay)
        multi_tensor_adam(0, None, tensors, *options)

    def adam_copy_supported(self) -> bool:
        return False

    adam_grad_scale_supported = adam_copy_supported


DEEPSPEED_OPS = {
    "fused_adam": lambda: SimpleNamespace(multi_tensor_adam=multi_tensor_adam),
    "cpu_adam": _HostAdam,
}
