"""Makes small sharded programs from a seed. About half have one planted fault."""

import random
from dataclasses import dataclass

# They need a function `summed`.
COPY_AND_REDUCE = """\
class Copy(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.view_as(x))
    backward = staticmethod(lambda ctx, grad: summed(grad))


class Reduce(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: summed(x))
    backward = staticmethod(lambda ctx, grad: grad)


"""
HEAD = f"""\
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import local_map
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

mesh = init_device_mesh("cpu", (2,), mesh_dim_names=("tp",))
torch.manual_seed(0)
R, S, P = [Replicate()], [Shard(1)], [Partial()]


def parameter(placements, *shape):
    return nn.Parameter(distribute_tensor(torch.randn(shape) / 2, mesh, placements))


def summed(tensor):
    tensor = tensor.contiguous().clone()
    dist.all_reduce(tensor, group=mesh.get_group())
    return tensor


{COPY_AND_REDUCE}"""
ACTIVATIONS = ("F.gelu", "F.silu", "torch.tanh", "torch.sigmoid")


@dataclass(frozen=True)
class RandomProgram:
    text: str
    fault: str | None


def make_program(seed):
    """`h` is a DTensor [2, 4, 8] all along: replicated (R), or sharded by sequence (S)."""
    rng = random.Random(seed)
    count = rng.randint(2, 4)
    faulty = rng.randrange(count) if seed % 2 else None
    layout, planted = rng.choice("RS"), None
    lines = [f"h = parameter({layout}, 2, 4, 8)"]
    for index in range(count):
        block, faults = rng.choice(BLOCKS)
        fault = rng.choice(list(faults)) if index == faulty else None
        wanted = faults.get(fault) or rng.choice("RS")
        if wanted != layout:
            lines.append(f"h = h.redistribute(placements={wanted})")
        layout, planted = wanted, planted or fault
        lines += block(rng, index, layout, fault)
    lines.append(rng.choice(LOSSES))
    return RandomProgram(HEAD + "\n".join([*lines, "loss.backward()", ""]), planted)


def _kernel(rng, n, layout, fault):
    """A replicated weight meets the shard of `h`."""
    gradient = {"R": "R", "S": "P"}[layout]
    gradient = {"gradient not declared": "R", "gradient declared partial": "P"}.get(fault, gradient)
    shape, body = rng.choice(
        [
            ("8", "x * w"),
            ("8", "(x + w).tanh()"),
            ("8, 8", "x @ w"),
            ("8", "F.layer_norm(x, (8,), w)"),
            ("8, 8", 'torch.einsum("bsi,oi->bso", x, w)'),
        ]
    )
    lines = [f"w{n} = parameter(R, {shape})", f"kernel = lambda x, w: {body}"]
    if rng.random() < 0.3:
        mapped = f"local_map(kernel, {layout}, ({layout}, R), ({layout}, {gradient}), mesh)"
        return [*lines, f"h = {mapped}(h, w{n})"]
    return [
        *lines,
        f"y = kernel(h.to_local(), w{n}.to_local(grad_placements={gradient}))",
        f"h = DTensor.from_local(y, mesh, {layout})",
    ]


def _plain_gain(rng, n, layout, fault):
    """The same with a parameter that is no DTensor."""
    gain = f"Copy.apply(g{n})" if layout == "S" and not fault else f"g{n}"
    return [
        f"g{n} = nn.Parameter(torch.randn(8))",
        f"h = DTensor.from_local(h.to_local() {rng.choice('*+')} {gain}, mesh, {layout})",
    ]


def _mixing(rng, n, layout, fault):
    """An operator along one dimension, which must not be the sharded one."""
    dim = 1 if fault or (layout == "R" and rng.random() < 0.5) else 2
    y = f"h.to_local().{rng.choice(['softmax', 'cumsum'])}({dim})"
    return [f"h = h + DTensor.from_local({y}, mesh, {layout})"]


def _mlp_by_hand(rng, n, layout, fault):
    activation = rng.choice(ACTIVATIONS)
    x = rng.choice(["x.to_local(grad_placements=P)", "Copy.apply(x.to_local())"])
    total = rng.choice(["Reduce.apply(y)", "DTensor.from_local(y, mesh, P).full_tensor()"])
    before = {
        "bias before the sum": [f"y = y + b{n}.to_local(grad_placements=P)"],
        "activation before the sum": [f"y = {activation}(y)"],
        "summed twice": ["y = Reduce.apply(y)"],
    }
    return [
        f"u{n}, d{n} = parameter([Shard(0)], 16, 8), parameter([Shard(1)], 8, 16)",
        f"b{n} = parameter(R, 8)",
        "x = h.redistribute(placements=R)",
        f"x = {'x.to_local()' if fault == 'input gradient not summed' else x}",
        f"y = F.linear({activation}(F.linear(x, u{n}.to_local())), d{n}.to_local())",
        *before.get(fault, []),
        f"y = DTensor.from_local({'y' if fault == 'sum left out' else total}, mesh, R)",
        f"h = h + (y{'' if fault == 'bias before the sum' else f' + b{n}'})"
        f".redistribute(placements={layout})",
    ]


def _mlp_by_plan(rng, n, layout, fault):
    declared = "R" if fault else layout
    columns = f"ColwiseParallel(input_layouts={declared}[0])"
    rows = f"RowwiseParallel(output_layouts={declared}[0])"
    return [
        f"m{n} = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8))",
        f'parallelize_module(m{n}, mesh, {{"0": {columns}, "2": {rows}}})',
        f"h = h + DTensor.from_local(m{n}(h.to_local()), mesh, {layout})",
    ]


# Each block's faults, with the layout that the fault needs.
BLOCKS = (
    (_kernel, {"gradient not declared": "S", "gradient declared partial": "R"}),
    (_plain_gain, {"plain gradient not summed": "S"}),
    (_mixing, {"operator across shards": "S"}),
    (
        _mlp_by_hand,
        dict.fromkeys(
            (
                "input gradient not summed",
                "bias before the sum",
                "activation before the sum",
                "sum left out",
                "summed twice",
            )
        ),
    ),
    (_mlp_by_plan, {"shard declared replicated": "S"}),
)
LOSSES = (
    "loss = h.full_tensor().square().mean()",
    "loss = h.square().sum().full_tensor()",
    "loss = h.tanh().mean().full_tensor()",
)
