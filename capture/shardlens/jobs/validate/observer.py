"""Carries out a rank's ops with real numbers, and lowers them as they run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from shardlens.jobs.validate import transfers
from shardlens.jobs.validate.builder import flatten_results, written_by
from shardlens.jobs.validate.claims import LOST_WRITE, Begun, Claims, draws
from shardlens.jobs.validate.lineage import Lineage
from shardlens.jobs.validate.outline import Outline
from shardlens.jobs.validate.randomness import FullDraws
from shardlens.jobs.validate.sizes import Budget
from shardlens.jobs.validate.spreads import holds_numbers, local_of
from shardlens.jobs.validate.transfers import Transfer
from shardlens.patching.patches import Function, Patches
from shardlens.tensors.operators import Operator, tensors_in

Communicate = Callable[[Transfer, int], None]
"""Fills a transfer's `receives` with what the other ranks send. It also gets the context."""

_WITHOUT_EFFECT_ON_NUMBERS = (
    "_c10d_functional._wrap_tensor_autograd.default",
    "aten.record_stream.default",
)


class Observer:
    """The recorder's observer (`shardlens.record.recorder.Observer`)."""

    def __init__(self, rank: int, communicate: Communicate, budget: Budget) -> None:
        self.lineage = Lineage(rank)
        self.communicate = communicate
        self._budget = budget
        self._claims = Claims(self.lineage)
        self._draws = FullDraws()
        self._operators: dict[Any, Operator] = {}
        self._depth = 0
        self._begun: Begun | None = None
        self._context = -1
        self._posted: list[tuple[Transfer, int]] = []
        self._defers_receives = False
        self._writes_to_copies: list[tuple[int, int]] = []

    def install(self, patches: Patches) -> None:
        """A receive takes place when it is waited for, so that a send can follow it."""
        observer = self

        class PostedReceive(dist.Work):
            def wait(self, timeout: Any = None) -> bool:
                observer.complete_receives(self.posted)
                return True

            is_completed = wait

        def receive(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            work, before = PostedReceive(), len(self._posted)
            self._defers_receives = True
            try:
                original(*args, **kwargs)
            finally:
                self._defers_receives = False
            work.posted = self._posted[before:]
            return work

        patches.wrap(dist.ProcessGroup, "recv", receive)

    def start_again(self, rank: int) -> None:
        """Begins another program: a reference, or an exported graph."""
        self.lineage = Lineage(rank)
        self._claims = Claims(self.lineage)
        self._writes_to_copies = []

    def finish(self) -> Outline:
        """A write to a copied view does no harm if nothing looks at the viewed tensor again."""
        lineage = self.lineage
        steps = lineage.outline.steps
        for index, storage in self._writes_to_copies:
            later = (view for step in steps[index + 1 :] for view in step.inputs)
            if all(lineage.storage(view) != storage for view in later):
                steps[index] = steps[index]._replace(claim=None)
        return lineage.outline

    def run(self, function: Any, args: Any, kwargs: dict[str, Any], context: int) -> Any:
        operator = self._operator(function)
        arguments = operator.bind(args, kwargs)
        operands = tensors_in(list(arguments.values()))
        if operator.kind != "view":
            self.await_receives(operands)
        if operator.kind == "wait":
            return args[0]
        if operator.name in _WITHOUT_EFFECT_ON_NUMBERS:
            return function(*args)
        if operator.collective:
            return self._run_collective(operator, arguments, context)
        lineage = self.lineage
        random = draws(operator, arguments)
        if operator.takes_sizes and operator.kind in ("factory", "random"):
            self._budget.expect(arguments)
        if random and (result := self._draw_in_full(operator, args, kwargs)) is not None:
            return result
        inputs = [] if self._depth else [lineage.view(t) for t in operands if not t.is_meta]
        result, call = lineage.builder.run(operator, args, kwargs, random)
        self._budget.check(lineage.builder.allocated_bytes)
        if self._depth:
            return result
        # DDP's set-up writes integers into tensors by their address.
        if operator.kind == "read" and operands[0].is_floating_point():
            lineage.witness(operands[0], context)
        written = [] if operator.changes_shape else written_by(operator, arguments)
        outputs = _distinct([*tensors_in(result), *written])
        kind = "random" if random else operator.kind
        step = lineage.add_step(operator.name, kind, context, inputs, outputs, written, call)
        if kind == "view" and isinstance(result, list | tuple):
            lineage.offer_choice(step)
        return result

    def enter(self, name: str, function: Any, args: Any, kwargs: Any, context: int) -> None:
        if self._depth == 0:
            self.await_receives(tensors_in(args))
            self._context = context
            operator = function and self._operator(function)
            self._begun = self._claims.begin(name, operator, args, kwargs)
            if self._begun and name == "dtensor.from_local":
                self.lineage.witness(args[0], context)
        self._depth += 1

    def leave(self, result: Any) -> None:
        self._depth -= 1
        begun = self._begun
        if self._depth or begun is None:
            return
        self._begun = None
        operator, lineage = begun.operator, self.lineage
        if result is None and (operator is None or operator.function._schema.returns):
            return
        written = written_by(operator, begun.arguments) if operator else []
        results = [tensor for tensor in flatten_results(result) if tensor is not None]
        outputs = [tensor for tensor in _distinct(results + written) if holds_numbers(tensor)]
        inputs = [held.view for held in begun.before]
        claim = self._claims.of(begun, result)
        signature = claim and claim.call
        lineage.add_step(
            begun.name, "dtensor", self._context, inputs, outputs, written, signature, claim
        )
        for tensor in written if operator and not operator.changes_shape else ():
            if found := self._claims.after_write(tensor):
                step = lineage.add_step(
                    LOST_WRITE, "dtensor", self._context, (), (), claim=found[0]
                )
                self._writes_to_copies.append((step, found[1]))

    def complete_receives(self, wanted: list[tuple[Transfer, int]]) -> None:
        """Messages between two ranks arrive in order, so earlier ones complete too."""
        ids = {id(posted) for posted in wanted}
        for index in reversed(range(len(self._posted))):
            if id(self._posted[index]) in ids:
                route = self._posted[index][0].collective
                ids |= {id(p) for p in self._posted[:index] if p[0].collective == route}
        due = [posted for posted in self._posted if id(posted) in ids]
        self._posted = [posted for posted in self._posted if id(posted) not in ids]
        with torch._C._DisableTorchDispatch(), torch.no_grad():
            for transfer, context in due:
                self._transfer(transfer, context)

    def await_receives(self, tensors: list[torch.Tensor]) -> None:
        if not self._posted:
            return
        storages = {local_of(t).untyped_storage()._cdata for t in tensors}
        self.complete_receives(
            [p for p in self._posted if p[0].receives[0].untyped_storage()._cdata in storages]
        )

    def _operator(self, function: Any) -> Operator:
        if function not in self._operators:
            self._operators[function] = Operator(function)
        return self._operators[function]

    def _draw_in_full(self, operator: Operator, args: Any, kwargs: Any) -> torch.Tensor | None:
        begun = self._begun
        if not begun or begun.operator is not operator or not isinstance(begun.tensors[0], DTensor):
            return None
        spread = begun.before[0].spread
        if not spread or not self._draws.applies(operator, args, spread):
            return None
        coordinate = begun.tensors[0].device_mesh.get_coordinate()
        result = self._draws.draw(operator, args, kwargs, spread, coordinate)
        self.lineage.builder.freeze([result])
        return result

    def _run_collective(self, operator: Operator, arguments: dict[str, Any], context: int) -> Any:
        result = transfers.allocate_result(operator, arguments)
        for tensor in tensors_in(result):
            self.lineage.builder.view(tensor, constant=False)
        for transfer in transfers.plan_transfers(operator, arguments, result):
            if transfer.collective.kind == "recv" and (
                self._defers_receives or "irecv" in operator.name
            ):
                self._posted.append((transfer, context))
            else:
                self._transfer(transfer, context, tensors_in(result))
        return transfers.result_of(operator, arguments) if result is None else result

    def _transfer(
        self, transfer: Transfer, context: int, result: list[torch.Tensor] | None = None
    ) -> None:
        collective, sends, receives = transfer
        lineage = self.lineage
        lineage.builder.communicate(collective, sends, receives)
        self.communicate(transfer, context)
        if not self._depth:
            inputs = list(map(lineage.view, sends))
            outputs = result or receives[:1]
            lineage.add_step(
                collective.kind, "collective", context, inputs, outputs, receives, collective
            )


def _distinct(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(tensor): tensor for tensor in tensors if not tensor.is_meta}.values())
