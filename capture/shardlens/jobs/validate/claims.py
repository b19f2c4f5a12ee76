"""States what must hold for each op on DTensors, for the first two oracles to check."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch.distributed.tensor import DTensor

from shardlens.jobs.validate.arguments import Unspeakable, spell_call
from shardlens.jobs.validate.builder import flatten_results, written_by
from shardlens.jobs.validate.lineage import Lineage
from shardlens.jobs.validate.outline import Claim, Held, Spread
from shardlens.jobs.validate.program import Axis, AxisKind, Call
from shardlens.jobs.validate.spreads import holds_numbers
from shardlens.tensors.operators import Operator, tensors_in

LOST_WRITE = "a write through a view"
READ = "aten._local_scalar_dense.default"

_TF32_EPSILON = 2.0**-10
_MATRIX_PRODUCTS = ("mm", "matmul", "linear", "convolution", "attention")
# Their further results are a kernel's private notes, such as a random seed or a padded sum.
_ONE_RESULT = ("attention", "nll_loss_forward", "nll_loss2d_forward")
# Between equal numbers, any index is right.
_TIES = ("sort", "topk", "aten.max.", "aten.min.", "argm", "kthvalue", "median", "mode", "max_pool")
# Handlers of loss and context parallelism compute something else than the op, on purpose.
_PLAIN_HANDLERS = ("convolution", "aten.argm", "aten.max.", "aten.min.")


class Begun(NamedTuple):
    """An op on DTensors, or a boundary (which has no operator), that has not ended yet."""

    name: str
    operator: Operator | None
    arguments: dict[str, Any]
    tensors: list[torch.Tensor]
    before: list[Held]


class _CopiedView(NamedTuple):
    call: Call
    base: Held
    view: Held


class Claims:
    def __init__(self, lineage: Lineage) -> None:
        self._lineage = lineage
        self._private: set[int] = set()
        self._copied_views: dict[int, _CopiedView] = {}

    def begin(self, name: str, operator: Operator | None, args: Any, kwargs: Any) -> Begun | None:
        arguments = operator.bind(args, kwargs) if operator else {"tensor": args[0]}
        names = operator.names if operator else arguments
        tensors = tensors_in([arguments[name] for name in names if name in arguments])
        if not all(map(holds_numbers, tensors)):
            return None
        return Begun(name, operator, arguments, tensors, list(map(self._lineage.hold, tensors)))

    def of(self, begun: Begun, result: Any) -> Claim | None:
        results = flatten_results(result)
        if begun.operator is None:
            return self._of_boundary(begun, results[0])
        spreads = [held.spread for held in begun.before if held.spread]
        if any(spread.ranks != spreads[0].ranks for spread in spreads):
            first = next(held for held in begun.before if held.spread)
            return Claim(None, [(first, True)], [], obstacle="its operands lie on several meshes")
        inputs = [self._as_operand(held, spreads[0]) for held in begun.before]
        if begun.name == READ:
            value = begun.before[0]._replace(spread=_replicated(spreads[0], begun.before[0].shape))
            return Claim(None, inputs, [(value, 0)])

        outputs = self._outputs(begun, begun.operator, results)
        call, obstacle = _unsharded_call(begun.operator, begun.arguments)
        if call is None:
            return Claim(None, inputs, [(held, -1) for held, _ in outputs], obstacle=obstacle)
        if begun.operator.kind == "view" and outputs:
            self._note_view(call, begun.before[0], outputs[0][0])
        epsilon = gpu_epsilon(begun.name) if torch.cuda._initialized else 0.0
        return Claim(call, inputs, outputs, epsilon) if outputs else None

    def after_write(self, tensor: torch.Tensor) -> tuple[Claim, int] | None:
        """If DTensor made a copy for a view, a write to it must show in the viewed tensor too.

        Returns that claim, and the storage that should have changed.
        """
        lineage = self._lineage
        copied = self._copied_views.get(lineage.storage(lineage.view(tensor)))
        if copied is None:
            return None
        base, view = (
            held._replace(probe=lineage.builder.probe(held.view))
            for held in (copied.base, copied.view)
        )
        return Claim(copied.call, [(base, True)], [(view, 1)]), lineage.storage(base.view)

    def _of_boundary(self, begun: Begun, result: Any) -> Claim | None:
        before = begun.before[0]
        if not isinstance(result, DTensor) or not holds_numbers(result):
            return Claim(None, [(before, True)], []) if before.spread else None
        after = self._lineage.hold(result)
        if (
            before.spread is None
            or after.spread is None
            or before.spread.ranks != after.spread.ranks
        ):
            return Claim(None, [], [(after, -1)])
        # In backward, torch relabels instead of splitting a value into terms.
        relabels = any(axis.kind == AxisKind.PARTIAL for axis in after.spread.axes)
        relabels &= torch._C._current_graph_task_id() != -1
        return Claim(None, [(before, True)], [(after, -1 if relabels else 0)])

    def _as_operand(self, held: Held, mesh: Spread) -> tuple[Held, bool]:
        if held.spread:
            return held, self._lineage.storage(held.view) not in self._private
        return held._replace(spread=_replicated(mesh, held.shape)), False

    def _outputs(self, begun: Begun, operator: Operator, results: Any) -> list[tuple[Held, int]]:
        lineage = self._lineage
        written = written_by(operator, begun.arguments)
        candidates = [(t, i) for i, t in enumerate(begun.tensors) if _among(t, written)]
        for position, tensor in enumerate(results):
            if not isinstance(tensor, DTensor) or _among(tensor, written):
                continue
            source = len(begun.tensors) + position
            if position and "backward" not in begun.name and _named(begun, _ONE_RESULT):
                self._private.add(lineage.storage(lineage.view(tensor)))
            elif tensor.dtype == torch.int64 and _named(begun, _TIES):
                candidates.append((tensor, -1))
            else:
                candidates.append((tensor, source))
        return [(lineage.hold(t), source) for t, source in candidates if isinstance(t, DTensor)]

    def _note_view(self, call: Call, base: Held, view: Held) -> None:
        storage = self._lineage.storage(view.view)
        if storage != self._lineage.storage(base.view) and call.name != "aten::_unsafe_view":
            self._copied_views[storage] = _CopiedView(call, base, view)


def _unsharded_call(operator: Operator, arguments: dict[str, Any]) -> tuple[Call | None, str]:
    """Without a call, why a result is not compared; no reason if there is nothing to compare."""
    if operator.is_empty or draws(operator, arguments):
        return None, ""
    handled = operator.function in DTensor._op_dispatcher._custom_op_handlers
    if handled and not any(part in operator.name for part in _PLAIN_HANDLERS):
        return None, "torch replaces it with a computation of its own"
    try:
        return spell_call(operator, arguments)[0], ""
    except Unspeakable as error:
        return None, f"it takes a Python object ({error})"


def draws(operator: Operator, arguments: dict[str, Any]) -> bool:
    return operator.kind == "random" or bool(arguments.get("dropout_p"))


def gpu_epsilon(name: str) -> float:
    """Of an op's single-precision products on a GPU, where TF32 may make them coarser."""
    products = any(part in name for part in _MATRIX_PRODUCTS)
    allowed = "convolution" in name or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _TF32_EPSILON if products and allowed else 0.0


def _replicated(mesh: Spread, shape: tuple[int, ...]) -> Spread:
    axes = tuple(Axis(AxisKind.REPLICATE, axis.size) for axis in mesh.axes)
    return mesh._replace(axes=axes, shape=shape)


def _named(begun: Begun, parts: tuple[str, ...]) -> bool:
    return any(part in begun.name for part in parts)


def _among(tensor: torch.Tensor, tensors: list[torch.Tensor]) -> bool:
    return any(tensor is other for other in tensors)
