"""Small scripts for validation, each in a correct form and with one fault.

`RIGHT if OK else WRONG` marks the fault. The lines at which it may be found end in `# here`.
"""

import textwrap

from support.program import write_files

PRELUDE = """\
import sys
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import *

OK = "--fault" not in sys.argv
DEVICE = "cuda" if "--cuda" in sys.argv else "cpu"
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh(DEVICE, (size,), mesh_dim_names=("tp",))
torch.manual_seed(0)
COLUMNS, ROWS = ColwiseParallel(), RowwiseParallel()
"""

VARIANTS = {
    "fused_qkv": """
        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.qkv, self.out = nn.Linear(16, 48), nn.Linear(16, 16)

            def forward(self, x):
                fused = self.qkv(x)
                by_head = fused.unflatten(-1, (-1, 3, 4)).movedim(-2, 0)
                q, k, v = by_head if OK else fused.unflatten(-1, (3, -1, 4)).movedim(-3, 0)  # here
                heads = [t.transpose(1, 2) for t in (q, k, v)]
                mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
                return self.out(mixed.transpose(1, 2).flatten(2))

        model = parallelize_module(Attention().to(DEVICE), mesh, {"qkv": COLUMNS, "out": ROWS})
        model(torch.randn(2, 6, 16).to(DEVICE)).square().mean().backward()
    """,
    "softmax_of_a_shard": """
        class Mixer(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

            def forward(self, x):
                return self.down(self.up(x).softmax(0 if OK else -1))  # here

        model = parallelize_module(Mixer().to(DEVICE), mesh, {"up": COLUMNS, "down": ROWS})
        model(torch.randn(4, 16).to(DEVICE)).sin().sum().backward()
    """,
    "gathered_on_access": """
        class Mixer(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(16, 32, False), nn.Linear(32, 16, False)

            def forward(self, x):
                return self.down(self.up(x).softmax(0 if OK else -1))  # here

        def gather(layer):
            stored = layer._parameters["weight"]
            _, by_tp = stored.placements
            whole = stored.redistribute(grid, [Replicate(), by_tp])
            local = whole.to_local(grad_placements=[Partial("avg"), by_tp])
            return DTensor.from_local(local, grid["tp"], [by_tp])

        grid = init_device_mesh(DEVICE, (2, size // 2), mesh_dim_names=("dp", "tp"))
        model = parallelize_module(Mixer().to(DEVICE), grid["tp"], {"up": COLUMNS, "down": ROWS})
        for layer, dim in ((model.up, 0), (model.down, 1)):
            full = layer.weight.full_tensor().detach()
            layer.weight = nn.Parameter(distribute_tensor(full, grid, [Shard(1 - dim), Shard(dim)]))
            layer.__class__ = type("Gathering", (nn.Linear,), {"weight": property(gather)})
        torch.manual_seed(1 + grid.get_local_rank("dp"))
        model(torch.randn(4, 16).to(DEVICE)).sin().sum().backward()
    """,
    "halved_in_bf16": """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.norm = nn.RMSNorm(128)
                self.up, self.down = nn.Linear(128, 1024), nn.Linear(1024, 128)

            def forward(self, x):
                hidden = F.silu(self.up(self.norm(x)))
                return x + self.down(hidden / (1024 if OK else hidden.shape[-1]) * 1024)  # here

        model = nn.Sequential(Block(), Block(), Block()).to(DEVICE, torch.bfloat16)
        parallelize_module(model, mesh, {"*.up": COLUMNS, "*.down": ROWS})
        model(torch.randn(64, 128).to(DEVICE, torch.bfloat16)).float().square().mean().backward()
    """,
    "mean_declared_a_sum": """
        x = distribute_tensor(torch.randn(8, 16), mesh, [Shard(0)])
        w = nn.Parameter(distribute_tensor(torch.randn(16, 4), mesh, [Replicate()]))
        local = (x @ w).to_local().square().mean(0)  # here
        mean = DTensor.from_local(local, mesh, [Partial("avg" if OK else "sum")])  # here
        print(mean.full_tensor())
    """,
    "gradients_summed_by_hand": """
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 4)).to(DEVICE)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        model(torch.randn(8, 16).to(DEVICE).chunk(size)[rank]).square().mean().backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)  # here
            parameter.grad /= size if OK else 1  # here
        optimizer.step()
    """,
    "wrong_shard_dimension": """
        x = distribute_tensor(torch.randn(8, 8), mesh, [Shard(0)])
        local = x.to_local().T.tanh()
        y = DTensor.from_local(local.T if OK else local.reshape(-1, 8), mesh, [Shard(0)])  # here
        print((y @ x).full_tensor())
    """,
    "missing_all_reduce": """
        x = distribute_tensor(torch.randn(4, 16), mesh, [Shard(1)]).to_local()
        w = distribute_tensor(torch.randn(16, 8), mesh, [Shard(0)]).to_local()
        y = x @ w
        if OK:
            dist.all_reduce(y)
        print(DTensor.from_local(y, mesh, [Replicate()]).sum())  # here
    """,
    "gradient_of_a_local_weight": """
        from torch.distributed.tensor.experimental import local_map

        w = nn.Parameter(distribute_tensor(torch.randn(16, 4), mesh, [Replicate()]))
        x = distribute_tensor(torch.randn(8, 16), mesh, [Shard(0)])
        layouts = ([Shard(0)], [Replicate()])
        gradients = ([Shard(0)], [Partial()]) if OK else None
        project = local_map(lambda x, w: (x @ w).relu(), [Shard(0)], layouts, gradients)
        project(x, w).sum().full_tensor().backward()  # here
    """,
    "seed_of_the_rank": """
        model = nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)).to(DEVICE)
        parallelize_module(model, mesh, {"0": COLUMNS, "2": ROWS})
        torch.manual_seed(0 if OK else rank)
        model(torch.randn(4, 16).to(DEVICE)).sum().backward()  # here
    """,
    "write_to_a_row": """
        table = distribute_tensor(torch.randn(8, 4), mesh, [Shard(1 if OK else 0)])
        table[2:5].mul_(0.5)  # here
        print(table.sum().full_tensor())
    """,
    "positions_of_a_shard": """
        x = distribute_tensor(torch.randn(2, 8, 4), mesh, [Shard(1)]).to_local()
        length = x.shape[1]
        positions = torch.arange(length, device=DEVICE) + (rank * length if OK else 0)  # here
        y = DTensor.from_local(x * positions[:, None].cos(), mesh, [Shard(1)])  # here
        print(y.full_tensor())
    """,
    "dropout_on_replicas": """
        model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 16), nn.Dropout(), nn.Linear(16, 8))
        parallelize_module(model.to(DEVICE), mesh, {"0": COLUMNS, "1": ROWS, "3": COLUMNS})
        batch = torch.randn(4, 16).to(DEVICE)
        torch.manual_seed(1 if OK else rank)
        model(batch).sum().backward()  # here
    """,
    "softmax_outside_the_model": """
        model = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8)).to(DEVICE)
        parallelize_module(model, mesh, {"0": COLUMNS, "2": ROWS})
        output = DTensor.from_local(model(torch.randn(4, 8).to(DEVICE)), mesh, [Replicate()])
        local = output.redistribute(mesh, [Shard(1)]).to_local().softmax(0 if OK else 1)  # here
        DTensor.from_local(local, mesh, [Shard(1)]).square().sum().full_tensor().backward()
    """,
    "norm_of_a_shard": """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

            def forward(self, x):
                hidden = self.up(x)
                scale = hidden.square().mean(-1, keepdim=True)  # here
                return self.down(hidden * scale.rsqrt())  # here

        model = Block().to(DEVICE)
        grid = init_device_mesh(DEVICE, (1, size), mesh_dim_names=("dp", "tp"))
        plan = {"up": ColwiseParallel(use_local_output=not OK), "down": ROWS}
        fully_shard(parallelize_module(model, grid["tp"], plan), mesh=grid["dp"])
        model(torch.randn(4, 16).to(DEVICE)).square().mean().backward()
    """,
    "unsharded_ahead": """
        class Block(nn.Module):
            def __init__(self):
                super().__init__()
                self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)

            def forward(self, x):
                return self.down(self.up(x).softmax(0 if OK else -1))  # here

        grid = init_device_mesh(DEVICE, (2, size // 2), mesh_dim_names=("dp", "tp"))
        model = parallelize_module(Block().to(DEVICE), grid["tp"], {"up": COLUMNS, "down": ROWS})
        fully_shard(model.up, mesh=grid["dp"])
        fully_shard(model, mesh=grid["dp"], reshard_after_forward=True)
        model.unshard()
        model(torch.randn(4, 16).to(DEVICE)).sin().sum().backward()
        model.unshard()
    """,
    "custom_op": """
        from torch.distributed.tensor.experimental import register_sharding

        @torch.library.custom_op("variants::cumulate", mutates_args=())
        def cumulate(x: torch.Tensor, dim: int) -> torch.Tensor:
            return x.cumsum(dim)

        cumulate.register_fake(lambda x, dim: torch.empty_like(x))

        @register_sharding(torch.ops.variants.cumulate.default)
        def rule(x, dim):
            return [([Shard(0)], [Shard(0), None])]

        x = distribute_tensor(torch.randn(8, 4), mesh, [Shard(0)])
        print(cumulate(x, 1 if OK else 0).full_tensor())  # here
    """,
    "flex_attention": """
        from torch.nn.attention.flex_attention import flex_attention

        class Attention(nn.Module):
            def __init__(self):
                super().__init__()
                self.qkv, self.out = nn.Linear(32, 192, bias=False), nn.Linear(64, 32)

            def forward(self, x):
                q, k, v = self.qkv(x).unflatten(-1, (-1, 3, 16)).permute(3, 0, 2, 1, 4)
                slopes = torch.arange(q.shape[1], device=x.device) * (0 if OK else 1) + 0.5  # here

                def bias(score, batch, head, query, key):
                    return score + slopes[head] * (key - query)  # here

                mixed = flex_attention(q, k, v, score_mod=bias)  # here
                return self.out(mixed.transpose(1, 2).flatten(2))

        model = parallelize_module(Attention().to(DEVICE), mesh, {"qkv": COLUMNS, "out": ROWS})
        model(torch.randn(1, 8, 32).to(DEVICE)).square().mean().backward()
    """,
    "pipeline": """
        from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

        def build():
            return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 8))

        whole = build().to(DEVICE)
        part = whole[: 2 if OK else 1] if rank == 0 else whole[2:]
        stage = PipelineStage(part, rank, size, torch.device(DEVICE))
        schedule = ScheduleGPipe(stage, 2, loss_fn=F.mse_loss)
        x, y = torch.randn(2, 4, 8).to(DEVICE)
        schedule.step(x) if rank == 0 else schedule.step(target=y)  # here
    """,
    "experts": """
        class Experts(nn.Module):
            def __init__(self):
                super().__init__()
                self.router = nn.Linear(8, 4, bias=False)
                self.weights = nn.Parameter(torch.randn(4, 8, 8))

            def forward(self, x):
                weights = self.weights.to_local()
                router = self.router.weight.to_local(grad_placements=[Partial()])
                x = x.to_local()
                scores, chosen = (x @ router.T).softmax(-1).max(-1)
                order = chosen.argsort(stable=True)  # here
                counts = torch.bincount(chosen, minlength=4)
                arriving = torch.empty_like(counts)
                dist.all_to_all_single(arriving, counts)
                sent, received = (c.view(size, -1).sum(1).tolist() for c in (counts, arriving))
                group = mesh.get_group()
                routed = funcol.all_to_all_single_autograd(x[order], received, sent, group)
                owners = torch.arange(4, device=x.device).repeat_interleave(arriving) % len(weights)
                results = torch.einsum("td,tde->te", routed, weights[owners])
                back = funcol.all_to_all_single_autograd(results, sent, received, group)
                unsorted = back[order.argsort() if OK else order]  # here
                return DTensor.from_local(unsorted * scores[:, None], mesh, [Shard(0)])

        model = Experts().to(DEVICE)
        model.weights = nn.Parameter(distribute_tensor(model.weights, mesh, [Shard(0)]))
        model.router.weight = nn.Parameter(distribute_tensor(model.router.weight, mesh))
        tokens = distribute_tensor(torch.randn(22, 8), mesh, [Shard(0)])
        model(tokens).square().sum().full_tensor().backward()
    """,
}
VARIANTS["summed_on_access"] = VARIANTS["gathered_on_access"].replace('"avg"', '"sum"')
REFERENCES = {"pipeline": "build"}
WORLD_SIZES = {"gathered_on_access": 4, "summed_on_access": 4, "unsharded_ahead": 4}


def write_variants(folder, names, *arguments):
    """Returns the targets `NAME` and `NAME_faulty`."""
    targets = {}
    for name in names:
        write_files(folder, {f"{name}.py": _text_of(name)})
        keys = {"script": f"{name}.py", "world-size": WORLD_SIZES.get(name, 2)}
        if name in REFERENCES:
            keys["reference"] = f"{name}:{REFERENCES[name]}"
        targets[name] = keys | {"args": list(arguments)}
        targets[f"{name}_faulty"] = keys | {"args": [*arguments, "--fault"]}
    return targets


def faulty_lines(name):
    lines = _text_of(name).splitlines()
    return [number for number, line in enumerate(lines, 1) if line.endswith("# here")]


def _text_of(name):
    return PRELUDE + textwrap.dedent(VARIANTS[name])
