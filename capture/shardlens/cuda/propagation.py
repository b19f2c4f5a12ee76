"""Which device an op's results are on, and which mixes of devices CUDA refuses."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import torch

from shardlens.cuda.devices import Devices
from shardlens.cuda.marks import HOST, Mark, is_gpu, is_host, set_mark
from shardlens.cuda.viewers import author_of_op, sees_gpu
from shardlens.tensors.operators import Operator

# Beside the pointwise ops, those that are known to want one device. Any other is let through.
_ONE_DEVICE = """mm addmm addmm_ bmm baddbmm addbmm mv addmv dot vdot addr _grouped_mm _scaled_mm
    convolution embedding _embedding_bag _embedding_bag_forward_only index_select gather take
    scatter scatter_ scatter_add scatter_add_ scatter_reduce scatter_reduce_ index_add index_add_
    index_copy index_copy_ masked_select masked_scatter masked_scatter_ cat stack where equal isin
    searchsorted bucketize bincount grid_sampler_2d _cdist_forward _prelu_kernel mkldnn_rnn_layer
    native_layer_norm native_batch_norm native_group_norm _fused_rms_norm nll_loss_forward
    nll_loss2d_forward mse_loss smooth_l1_loss huber_loss binary_cross_entropy
    binary_cross_entropy_with_logits add_ sub_ mul_ div_ lerp_ masked_fill masked_fill_"""
_INDEXING = "index index_put index_put_ _index_put_impl_"
_COPYING = "copy copy_ _to_copy clone fill fill_ set_ resize_as_ _pack_padded_sequence"
# Its C++ moves operands to the GPU, which is no op between two CPU tensors.
_MOVING_FUNCTIONS = ("ctc_loss",)


class _Rule(NamedTuple):
    follows_first: bool
    """The result is where the first operand is, wherever the others are."""
    wants_one_device: bool
    indexes: bool


class Propagation:
    def __init__(self, devices: Devices, refuses: bool) -> None:
        """Where graphs are compiled, their moves are left out, so nothing is to be refused."""
        self._devices = devices
        self._refuses = refuses
        self._has_host_gradients = False

    def device_of_results(
        self,
        operator: Operator,
        tensors: list[torch.Tensor],
        marks: list[Mark | None],
        asked: Mark | None,
    ) -> Mark | None:
        """`marks` are the operands', and `asked` is what `device=` named. Raises as CUDA would."""
        if asked is not None or not marks or not self._devices.is_simulated:
            return asked
        first = marks[0]
        # Pinned memory is equal to the host's, and no op's result is pinned.
        if marks.count(first) < len(marks):
            first = self._of_mixed(operator, tensors, marks)
        if first is None or is_host(first):
            return first and HOST
        # The engine would move such gradients to the host, and does not here.
        return None if self._has_host_gradients and _is_in_backward() else first

    def mark_results(self, operator: Operator, results: list[Any], device: Mark | None) -> None:
        if operator.name == "aten._pack_padded_sequence.default":
            set_mark(results[1], HOST)
        for result in results:
            set_mark(result, device)

    def may_refuse(self) -> bool:
        """The backward pass, and code that sees the CPU, leave out moves that CUDA's would make."""
        if not self._refuses or _is_in_backward():
            return False
        code = author_of_op().f_code
        return sees_gpu(code.co_filename) and code.co_name not in _MOVING_FUNCTIONS

    def _of_mixed(
        self, operator: Operator, tensors: list[torch.Tensor], marks: list[Mark | None]
    ) -> Mark | None:
        rule = _rule(operator.name, operator.is_pointwise)
        on_gpu = next(filter(is_gpu, marks), None)
        on_host = [tensor for tensor, mark in zip(tensors, marks, strict=True) if is_host(mark)]
        if on_gpu is None:
            has_host_operand = any(tensor.ndim for tensor in on_host)
            return marks[0] if rule.follows_first else HOST if has_host_operand else None
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in on_host):
            self._has_host_gradients = True
        refusal = self._refusal(operator, rule, tensors, marks, on_gpu)
        if refusal and self.may_refuse():
            raise RuntimeError(refusal)
        return marks[0] if rule.follows_first else on_gpu

    def _refusal(
        self,
        operator: Operator,
        rule: _Rule,
        tensors: list[torch.Tensor],
        marks: list[Mark | None],
        on_gpu: Mark,
    ) -> str:
        operands = list(zip(tensors, marks, strict=True))
        if rule.indexes:
            puts = "put" in operator.name
            if is_host(marks[0]) and any(map(is_gpu, marks[1 : len(marks) - puts])):
                return (
                    "indices should be either on cpu or on the same device as the indexed "
                    "tensor (cpu)"
                )
            operands = [operands[0], operands[-1]] if puts and tensors[-1].ndim else []
        elif "masked_fill" in operator.name:
            operands = operands[:2]
        elif not rule.wants_one_device:
            return ""
        if not any(is_gpu(mark) for _, mark in operands):
            return ""
        for position, (tensor, mark) in enumerate(operands):
            # A kernel takes a CPU tensor without dimensions as a number, but cannot write to it.
            is_number = not tensor.ndim and not (position == 0 and "self" in operator.written)
            # `cat` skips these.
            is_ignored = tensor.shape == (0,)
            on_other_gpu = is_gpu(mark) and mark is not on_gpu and self._devices.has_chosen
            if on_other_gpu or (is_host(mark) and not is_number and not is_ignored):
                return (
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {on_gpu} and {mark}!"
                )
        return ""


def _is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


@functools.cache
def _rule(full_name: str, is_pointwise: bool) -> _Rule:
    namespace, name, _ = full_name.split(".")
    if namespace != "aten":
        return _Rule(False, False, False)
    indexes = name in _INDEXING.split()
    copies = name in _COPYING.split()
    wants_one_device = not copies and (is_pointwise or name in _ONE_DEVICE.split())
    return _Rule(indexes or copies, wants_one_device, indexes)
