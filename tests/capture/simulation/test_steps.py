"""A run leaves its training loop in time, and goes on to the end of the script."""

import textwrap

import pytest

MODEL = """
layer = nn.Linear(4, 4)
optimizer = torch.optim.SGD(layer.parameters(), lr=0.1)
def backward():
    layer(torch.ones(4)).tanh().sum().backward()
"""


@pytest.fixture
def train(record):
    return lambda source, **fields: record(MODEL + textwrap.dedent(source), **fields)


def backward_passes(trace):
    trace.assert_finished()
    return sum(op.name == "aten.tanh_backward.default" for op in trace.ops())


@pytest.mark.parametrize("header", ["for _ in range(10**9):", "while True:"])
@pytest.mark.parametrize("steps", [1, 3])
def test_nested_loops_are_left_and_the_rest_runs(train, header, steps):
    source = f"""
        for epoch in range(100):
            {header}
                backward()
                optimizer.step()
        after = torch.ones(7)
    """
    trace = train(source, steps=steps)
    assert backward_passes(trace) == steps
    assert trace.held("after") == {"f32[7]"}


def test_accumulation_is_one_step(train):
    trace = train("""
        for index in range(100):
            backward()
            if index % 4 == 3:
                optimizer.step()
    """)
    assert backward_passes(trace) == 4


def test_loops_that_do_not_train_run_whole(train):
    trace = train("""
        backward()
        optimizer.step()
        total = 0
        for number in range(100):
            total += number
        assert total == 4950
    """)
    assert backward_passes(trace) == 1


def test_branches_that_a_left_loop_never_took_are_reported(train):
    trace = train("""
        for step in range(100):
            backward()
            optimizer.step()
            if step == 50:
                dist.barrier()
            if step == 0:
                print("started")
    """)
    assert [fact["source"] for fact in trace.facts("unreached")] == ["dist.barrier()"]


def test_a_script_that_never_ends_is_stopped_at_its_line(record):
    trace = record("import time\ntime.sleep(1000)", timeout=5)
    assert trace.ending == "stopped"
    assert trace.facts("limit")[0]["source"] == "time.sleep(1000)"
