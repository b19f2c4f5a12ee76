"""Makes whole training steps from a seed, in five kinds of parallelism. Half have one fault."""

import random

from e2e.rules.random_programs import ACTIVATIONS, COPY_AND_REDUCE, RandomProgram

HEAD = f"""\
from contextlib import nullcontext
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)


def summed(tensor):
    tensor = tensor.contiguous().clone()
    dist.all_reduce(tensor)
    return tensor


def squares(parameters):
    return sum(each.grad.square().sum() for each in parameters)


{COPY_AND_REDUCE}"""
OPTIMIZERS = ("SGD({}, lr=0.1)", "SGD({}, lr=0.1, momentum=0.9)", "Adam({})", "AdamW({}, lr=0.01)")
LOSSES = ("F.mse_loss({}, y)", "F.cross_entropy({}, y.argmax(-1))", "({} - y).abs().mean()")
CLIP = "nn.utils.clip_grads_with_norm_(model.parameters(), 0.01, ({}).sqrt())"


def make_step(seed):
    rng = random.Random(seed)
    build, faults = KINDS[seed // 2 % len(KINDS)]
    fault = rng.choice(faults) if seed % 2 else None
    lines = build(_Choices(rng, fault))
    name = fault and f"{build.__name__.removeprefix('_')}: {fault}"
    return RandomProgram(HEAD + "\n".join([*lines, ""]), name)


class _Choices:
    def __init__(self, rng, fault):
        self.rng, self.fault = rng, fault or ""
        self.activation, self.loss = rng.choice(ACTIVATIONS), rng.choice(LOSSES)
        self.optimizer = f"optimizer = torch.optim.{rng.choice(OPTIMIZERS)}".format(
            "model.parameters()"
        )
        self.passes = rng.randint(2 if "micro-batch" in self.fault else 1, 3)
        self.clips = "clip" in self.fault or rng.random() < 0.5

    def module(self, members, forward):
        return [
            "class Model(nn.Module):",
            "    def __init__(self):",
            "        super().__init__()",
            *(f"        {line}" for line in members),
            "    def forward(self, x):",
            *(f"        {line}" for line in forward),
            "model = Model()",
        ]

    def mlp(self):
        norm = self.rng.choice(["nn.LayerNorm(16)", "nn.RMSNorm(16)", "nn.Identity()"])
        return self.module(
            [f"self.up, self.norm, self.down = nn.Linear(8, 16), {norm}, nn.Linear(16, 8)"],
            [f"return self.down({self.activation}(self.norm(self.up(x))))"],
        )

    def loop(self, is_split, after_backward, scale="", around="nullcontext()", forward=None):
        """The ranks cut one batch, take every other sample of it, or draw their own."""
        own = "0" if self.fault == "same samples" else "rank"
        cut = self.rng.choice([f".chunk(world)[{own}]", f"[{own}::world]"]) if is_split else ""
        draws = is_split and own == "rank" and self.rng.random() < 0.4
        batch = "torch.randn(4, 8), torch.randn(4, 8)"
        if not draws:
            batch = f"inputs[step, index]{cut}, targets[step, index]{cut}"
        backward = f"({self.loss.format('model(x)')} / {self.passes}{scale}).backward()"
        return [
            f"inputs, targets = torch.randn(2, 3, {self.passes}, 8, 8)",
            *(["torch.manual_seed(1 + rank)"] if draws else []),
            "for step in range(3):",
            f"    for index in range({self.passes}):",
            f"        x, y = {batch}",
            f"        with {around}:",
            f"            {forward or backward}",
            *(f"    {line}" for line in after_backward),
            "    optimizer.step()",
            "    optimizer.zero_grad()",
        ]


def _ddp(c):
    last = 0 if c.fault == "last micro-batch not reduced" else c.passes - 1
    clip = ["nn.utils.clip_grad_norm_(model.parameters(), 0.01)"] if c.clips else []
    if c.fault == "averaged twice":
        clip = ["for each in model.parameters(): each.grad /= world"]
    around = f"nullcontext() if index == {last} else model.no_sync()"
    wrap = "model = nn.parallel.DistributedDataParallel(model)"
    return [*c.mlp(), wrap, c.optimizer, *c.loop(True, clip, around=around)]


def _fsdp2(c):
    shard = ["fully_shard(model.up)", "fully_shard(model.down)", "fully_shard(model)"]
    if c.fault == "a layer outside FSDP":
        shard, c.clips = shard[:1], False
    clip = ["nn.utils.clip_grad_norm_(model.parameters(), 0.01)"] if c.clips else []
    if c.fault == "clipped by a shard's norm":
        clip = [
            "shards = [each.grad.to_local() for each in model.parameters()]",
            "norm = nn.utils.get_total_norm(shards)",
            "for each in shards: each.mul_((0.01 / norm).clamp(max=1))",
        ]
    scale = " * world" if c.fault == "loss times the ranks" else ""
    set_up = [c.optimizer, *shard] if c.fault == "optimizer made first" else [*shard, c.optimizer]
    return [*c.mlp(), *set_up, *c.loop(True, [] if scale else clip, scale)]


def _tensor(c):
    def shard(name, dim, *shape):
        drawn = f"(torch.randn{shape} / 3).chunk(world, {dim})[rank].clone()"
        return f"self.{name} = nn.Parameter({drawn})"

    x = "self.norm(x)" if c.fault == "input gradient not summed" else "Copy.apply(self.norm(x))"
    inner = "h.softmax(-1)" if c.fault == "softmax over a shard" else f"{c.activation}(h)"
    total = "y" if c.fault == "sum left out" else "Reduce.apply(y)"
    model = c.module(
        ["self.norm = nn.LayerNorm(8)", shard("up", 0, 16, 8), shard("down", 1, 8, 16)],
        [f"h = F.linear({x}, self.up)", f"y = F.linear({inner}, self.down)", f"return x + {total}"],
    )
    norm = {
        "clipped by a shard's norm": "squares(model.parameters())",
        "replicas counted twice in clipping": "summed(squares(model.parameters()))",
    }.get(c.fault, "summed(squares([model.up, model.down])) + squares(model.norm.parameters())")
    return [*model, c.optimizer, *c.loop(False, [CLIP.format(norm)] if c.clips else [])]


def _pipeline(c):
    """A schedule that scales is called once for each step."""
    scales = bool(c.fault and "divided" in c.fault) or c.rng.random() < 0.5
    c.passes = 1 if scales else c.passes
    c.passes = 2 if c.fault == "divided in each round" else c.passes
    count = c.passes * (1 if scales and c.fault != "divided twice" else 2)
    tie = ["whole[2].weight = whole[0].weight"] if c.fault == "tie not reduced" else []
    norm = "squares(model.parameters())"
    norm = norm if c.fault == "clipped by a stage's norm" else f"summed({norm})"
    if c.fault == "clipped by a stage's norm":
        norm = "nn.utils.get_total_norm([each.grad for each in model.parameters()]).square()"
    return [
        "whole = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.LayerNorm(8))",
        *tie,
        "model = whole[:2] if rank == 0 else whole[2:]",
        'stage = PipelineStage(model, rank, 2, torch.device("cpu"))',
        f"loss_fn = lambda out, y: {c.loss.format('out')} / {count}",
        f"schedule = {c.rng.choice(['Schedule1F1B', 'ScheduleGPipe'])}"
        f"(stage, 2, loss_fn=loss_fn, scale_grads={scales})",
        c.optimizer,
        *c.loop(
            False,
            [CLIP.format(norm)] if c.clips else [],
            forward="schedule.step(x) if rank == 0 else schedule.step(target=y)",
        ),
    ]


def _experts(c):
    model = c.module(
        [
            "self.router = nn.Linear(8, 4, bias=False)",
            "self.experts = nn.Parameter((torch.randn(4, 8, 8) / 3).chunk(world)[rank].clone())",
        ],
        [
            "swap = lambda t: differentiable.all_to_all_single(torch.empty_like(t), t)",
            "inbox = swap(x.expand(4, -1, -1).contiguous()).unflatten(0, (world, -1))",
            f"outbox = {c.activation}(inbox @ self.experts).flatten(0, 1)",
            "return x + (swap(outbox) * self.router(x).softmax(-1).T[..., None]).sum(0)",
        ],
    )
    router, experts = "model.router.weight.grad", "model.experts.grad"
    after = {
        "router not reduced": [f"{experts} /= world"],
        "experts not divided": [f"{router} = summed({router}) / world"],
        "experts averaged as replicas": [
            "for each in model.parameters(): each.grad = summed(each.grad) / world"
        ],
    }.get(c.fault, [f"{router} = summed({router}) / world", f"{experts} /= world"])
    norm = "summed(squares([model.experts])) + squares([model.router.weight])"
    norm = "squares(model.parameters())" if "clip" in c.fault else norm
    return [*model, c.optimizer, *c.loop(True, after + ([CLIP.format(norm)] if c.clips else []))]


KINDS = (
    (_ddp, ("last micro-batch not reduced", "averaged twice", "same samples")),
    (
        _fsdp2,
        (
            "optimizer made first",
            "a layer outside FSDP",
            "clipped by a shard's norm",
            "loss times the ranks",
        ),
    ),
    (
        _tensor,
        (
            "input gradient not summed",
            "softmax over a shard",
            "sum left out",
            "clipped by a shard's norm",
            "replicas counted twice in clipping",
        ),
    ),
    (
        _pipeline,
        ("divided twice", "divided in each round", "tie not reduced", "clipped by a stage's norm"),
    ),
    (
        _experts,
        (
            "router not reduced",
            "experts not divided",
            "experts averaged as replicas",
            "clipped by a rank's norm",
        ),
    ),
)
