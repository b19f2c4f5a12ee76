"""A script that traces its own step, as torchtitan's graph trainer does."""

from support.backend import assert_passed, validate_targets
from support.program import shardlens, write_files, write_targets

SCRIPT = """
    import torch, torch.distributed as dist
    import torch.distributed._functional_collectives as funcol
    from torch.fx.experimental.proxy_tensor import make_fx

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    weight = torch.nn.Parameter(torch.randn(4, 4))
    optimizer = torch.optim.SGD([weight], lr=0.1)

    def step(weight, batch):
        loss = (batch @ weight).tanh().mean()
        (gradient,) = torch.autograd.grad(loss, weight)
        total = funcol.wait_tensor(funcol.all_reduce(gradient, "sum", dist.group.WORLD))
        return loss, total / dist.get_world_size()

    batch = torch.randn(8, 4).chunk(dist.get_world_size())[dist.get_rank()]
    graph = make_fx(step, tracing_mode="fake")(weight, batch)
    is_backward = False
    for node in graph.graph.nodes:
        is_backward |= node.name == "ones_like"
        node.meta["autograd_backward"] = is_backward
    with torch.no_grad():
        loss, weight.grad = graph(weight, batch)
    optimizer.step()
"""


def test_its_graph_is_the_exported_one_and_validates(tmp_path):
    write_files(tmp_path, {"train.py": SCRIPT})
    targets = {"train.py": {"world-size": 2}}
    write_targets(tmp_path, targets)
    done = shardlens("graph", "--source", "exported", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert "# source: the graph that the script traces itself" in done.stdout
    assert "#   backward on world: 1 all_reduce" in done.stdout
    assert_passed(validate_targets(tmp_path, targets, "--source", "exported")["train.py"])
