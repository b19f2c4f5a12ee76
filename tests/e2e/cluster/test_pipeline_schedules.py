"""torch's schedules do not hang, and their stages learn each other's shapes."""

import pytest

from e2e.rules.marked_programs import NO_DYNAMO
from support.program import check_targets, write_files

SCRIPT = """
    import sys, torch, torch.distributed as dist
    from torch.distributed import pipelining

    backend, name = sys.argv[1:]
    dist.init_process_group(backend)
    rank, world = dist.get_rank(), dist.get_world_size()
    device = torch.device("cuda", rank % 8) if backend == "nccl" else torch.device("cpu")
    places = [rank, 2 * world - 1 - rank if name == "ZBVZeroBubble" else world + rank]
    places = places[:1] if name in ("GPipe", "1F1B") else places
    count = world * len(places)
    layers = [torch.nn.Linear(8 + at, 9 + at, device=device) for at in places]
    stages = [pipelining.PipelineStage(*each, count, device) for each in zip(layers, places)]
    schedule = getattr(pipelining, f"Schedule{name}")(
        stages if len(stages) > 1 else stages[0], 2 * world, torch.nn.functional.mse_loss
    )
    optimizer = torch.optim.SGD(torch.nn.ModuleList(layers).parameters(), lr=0.1)
    for _ in range(10):
        inputs = [torch.ones(4 * world, 8, device=device)] if 0 in places else []
        target = torch.ones(4 * world, 8 + count, device=device) if count - 1 in places else None
        schedule.step(*inputs, target=target)
        optimizer.step()
"""
SCHEDULES = ["GPipe", "1F1B", "Interleaved1F1B", "LoopedBFS", "InterleavedZeroBubble"]
SCHEDULES += ["ZBVZeroBubble"]
EVERY = [(b, name, size) for b in ("nccl", "gloo") for name in SCHEDULES for size in (2, 4)]
EVERY += [("nccl", "1F1B", 12)]


@pytest.mark.compat
@pytest.mark.parametrize(
    "runs", [[("nccl", "1F1B", 3)], pytest.param(EVERY, marks=pytest.mark.slow)]
)
def test_a_schedule_is_clean(tmp_path, runs):
    write_files(tmp_path, {"train.py": SCRIPT})
    shared = {"script": "train.py", "steps": 2, "rules": NO_DYNAMO}
    targets = {
        f"{backend}-{name}-{size}": {"args": [backend, name], "world-size": size, **shared}
        for backend, name, size in runs
    }
    wrong = {
        name: [found["message"] for found in checked.diagnostics]
        for name, checked in check_targets(tmp_path, targets).items()
        if checked.problems or not checked.complete
    }
    assert wrong == {}
