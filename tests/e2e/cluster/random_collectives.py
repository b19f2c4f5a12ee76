"""Writes random Gloo programs of collectives, groups and messages, with and without a fault.

A correct program has one order of all its calls, which every rank follows. A fault changes one
rank's part. Whether the program still ends is for real Gloo ranks to say.
"""

import random
from collections import defaultdict
from dataclasses import dataclass, field, replace

HEADER = """\
import datetime, json, os, pathlib
import torch
import torch.distributed as dist

limit = datetime.timedelta(seconds=float(os.environ.get("PATIENCE", 5)))
dist.init_process_group("gloo", init_method=os.environ.get("MEETING_PLACE"), timeout=limit,
                        rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]))
rank = dist.get_rank()
groups = [dist.new_group(ranks, timeout=limit) for ranks in {groups}]
seen, state = [], rank + 1


def data(size, dtype):
    return ((torch.arange(size) * (rank + 2) + state) % 5 + 1).to(getattr(torch, dtype))


def note(value):
    global state
    if isinstance(value, torch.Tensor):
        value = [value]
    value = [each.tolist() if isinstance(each, torch.Tensor) else each for each in value]
    seen.append(value)
    state = (state * 3 + len(json.dumps(value)) + sum(json.dumps(value).encode())) % 97

"""
FOOTER = """
values = pathlib.Path(__file__).with_suffix(f".{rank}.json")
if "MEETING_PLACE" in os.environ:
    values.write_text(json.dumps(seen))
elif values.exists():
    assert seen == json.loads(values.read_text())
"""
COLLECTIVES = [
    *("all_reduce", "broadcast", "all_gather", "reduce_scatter", "all_to_all", "reduce"),
    *("gather", "scatter", "barrier", "all_gather_object", "broadcast_object"),
]
REDUCTIONS = ["SUM", "MAX", "MIN", "PRODUCT"]


@dataclass(frozen=True)
class Call:
    name: str
    kind: str
    group: int
    size: int
    dtype: str
    root: int  # Or the other end of a message.
    reduction: str = "SUM"
    tag: int = 0
    is_async: bool = False


@dataclass(frozen=True)
class Wait:
    call: Call


@dataclass
class Program:
    world_size: int
    groups: list
    steps: dict = field(default_factory=lambda: defaultdict(list))
    fault: str = ""

    def source(self):
        lines = [HEADER.format(groups=self.groups)]
        for rank in range(self.world_size):
            lines += [f"if rank == {rank}:", "    pass"]
            lines += [
                f"    {line}" for step in self.steps[rank] for line in self._spell(step, rank)
            ]
        return "\n".join(lines) + FOOTER

    def calls_disagree(self):
        """Whether calls that meet differ. Gloo may then end all the same, with wrong data."""
        routes = defaultdict(lambda: defaultdict(list))
        for rank, steps in self.steps.items():
            for call in (step for step in steps if isinstance(step, Call)):
                route, what = call.group, replace(call, name="", is_async=False)
                if call.kind in ("send", "recv"):
                    ends = (rank, call.root) if call.kind == "send" else (call.root, rank)
                    route, what = (call.group, ends, call.tag), (call.size, call.dtype)
                routes[route][rank].append(what)
        return any(
            len(set(calls)) > 1
            for by_rank in routes.values()
            for calls in zip(*by_rank.values(), strict=False)
        )

    def _spell(self, step, rank):
        if isinstance(step, Wait):
            return [f"{step.call.name}_work.wait()", f"note({step.call.name})"]
        members, name, root = self.groups[step.group], step.name, step.root
        count = len(members)

        def data(size=step.size):
            return f"data({size}, {step.dtype!r})"

        pieces = f"list({data(step.size * count)}.chunk({count}))"
        reduction, is_root = f"dist.ReduceOp.{step.reduction}", rank == root
        sent = [(rank + other * step.size) % 3 for other in members]
        received = [(other + rank * step.size) % 3 for other in members]
        result, call = {
            "all_reduce": (data(), f"all_reduce({name}, {reduction}"),
            "broadcast": (data(), f"broadcast({name}, {root}"),
            "all_gather": (pieces, f"all_gather({name}, {data()}"),
            "reduce_scatter": (data(), f"reduce_scatter({name}, {pieces}, {reduction}"),
            "all_to_all": (
                data(sum(received)),
                f"all_to_all_single({name}, {data(sum(sent))}, {received}, {sent}",
            ),
            "reduce": (
                data() if is_root else "[]",
                f"reduce({name if is_root else data()}, {root}, {reduction}",
            ),
            "gather": (
                pieces if is_root else "[]",
                f"gather({data()}, {name if is_root else None}, {root}",
            ),
            "scatter": (data(), f"scatter({name}, {pieces if is_root else None}, {root}"),
            "barrier": ("[]", "barrier("),
            "all_gather_object": (f"[None] * {count}", f"all_gather_object({name}, 'x' * state"),
            "broadcast_object": ("[state, {}]", f"broadcast_object_list({name}, {root}"),
            "send": (data(), f"{'i' * step.is_async}send({name}, {root}, tag={step.tag}"),
            "recv": (data(), f"{'i' * step.is_async}recv({name}, {root}, tag={step.tag}"),
        }[step.kind]
        call += f"{'' if call.endswith('(') else ', '}group=groups[{step.group}]"
        if step.is_async and step.kind not in ("send", "recv"):
            call += ", async_op=True"
        lines = [f"{name} = {result}", f"{name}_work = dist.{call})"]
        return lines if step.is_async else [*lines, f"note({name})"]


def write_program(seed):
    """Programs with an odd seed get a fault."""
    chance = random.Random(seed)
    size = chance.randint(2, 4)
    subsets = [sorted(chance.sample(range(size), chance.randint(2, size))) for _ in range(2)]
    program = Program(size, [list(range(size)), *subsets])
    for number in range(chance.randint(3, 8)):
        _add_call(program, f"t{number}", chance)
    for steps in program.steps.values():
        for call in [step for step in steps if isinstance(step, Call) and step.is_async]:
            steps.insert(chance.randint(steps.index(call) + 1, len(steps)), Wait(call))
    if seed % 2:
        _add_fault(program, chance)
    return program


def _add_call(program, name, chance):
    group = chance.randrange(len(program.groups))
    members = program.groups[group]
    size, dtype = chance.randint(1, 4), chance.choice(["int64", "float32"])
    if chance.random() < 0.4:
        sender, receiver = chance.sample(members, 2)
        tag = chance.randrange(2)
        for rank, kind, other in ((sender, "send", receiver), (receiver, "recv", sender)):
            is_async = chance.random() < 0.4
            program.steps[rank].append(
                Call(name, kind, group, size, dtype, other, "", tag, is_async)
            )
        return
    kind = chance.choice(COLLECTIVES)
    has_root = kind in ("broadcast", "reduce", "gather", "scatter", "broadcast_object")
    has_tensors = kind != "barrier" and "object" not in kind
    root = chance.choice(members) if has_root else -1
    reduction = chance.choice(REDUCTIONS) if "reduce" in kind else ""
    call = Call(
        name, kind, group, size * has_tensors, dtype if has_tensors else "", root, reduction
    )
    for rank in members:
        is_async = has_tensors and chance.random() < 0.25
        program.steps[rank].append(replace(call, is_async=is_async))


def _add_fault(program, chance):
    steps = program.steps[chance.choice([rank for rank, own in program.steps.items() if own])]
    call = chance.choice([step for step in steps if isinstance(step, Call)])
    own = [call, Wait(call)] if call.is_async else [call]
    position = steps.index(call)
    program.fault = chance.choice(["moved", "moved", "moved", "dropped", "changed"])
    steps[:] = [step for step in steps if step not in own]
    if program.fault == "moved":
        position = chance.choice([at for at in range(len(steps) + 1) if at != position] or [0])
    elif program.fault == "changed" and call.kind in ("send", "recv"):
        call = replace(call, tag=1 - call.tag)
    elif program.fault == "changed" and call.size and call.kind != "all_to_all":
        call = replace(call, size=call.size + 1)
    if program.fault != "dropped":
        steps[position:position] = [call, Wait(call)] if call.is_async else [call]
