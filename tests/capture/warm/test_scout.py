"""The run that shows the groups ends as soon as it has."""

import pytest

from support.trace import Trace

SCRIPT = """
    import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    x = torch.ones(1, requires_grad=True)
    {}
    x.backward()
    for micro_batch in range(3):
        (2 * x).backward()
        print(micro_batch)
        {}
"""
PAIRS = "pair, _ = dist.new_subgroups(2)"


@pytest.mark.parametrize(
    ("set_up", "after_backward", "passes"),
    [
        ("", "", 0),
        ("dist.new_group(); dist.new_subgroups(1)", "", 0),
        (f"{PAIRS}; dist.barrier(pair); dist.new_subgroups(2)", "", 0),
        (PAIRS, "dist.all_reduce(x.grad, group=pair)", 1),
        (PAIRS, "", 3),
    ],
)
def test_it_ends_when_each_group_was_used(torch_worker, tmp_path, set_up, after_backward, passes):
    script = SCRIPT.format(set_up, after_backward)
    outcome = torch_worker.run(tmp_path, script, world_size=16, steps=3, options={"scout": True})
    assert outcome.output.split() == list(map(str, range(passes)))
    assert bool(Trace(outcome.records).facts("scouted")) == (passes < 3)
