"""Large tensors have shapes and no numbers; what decides control flow has numbers."""

import pytest

pytestmark = pytest.mark.compat


def test_a_terabyte_trains_in_no_memory(record):
    source = """
        weight = torch.randn(1 << 19, 1 << 19, device="cuda", requires_grad=True)
        product = torch.empty(8, 1 << 19, device="cuda") @ weight
        product.sum().backward()
    """
    trace = record(source, memory_limit=1 << 30)
    trace.assert_finished()
    assert trace.gradients_of("weight") == {"f32[524288, 524288]"}
    assert trace.is_made_up("product")


def test_small_and_integer_tensors_are_real(record):
    trace = record("""
        small = torch.full((4,), 1.5).square()
        ids = torch.arange(1 << 20) * 2
        assert small.sum().item() == 9 and ids[-1].item() == (1 << 21) - 2
        reduced = torch.ones(4, device="cuda")
        dist.all_reduce(reduced)
        derived = reduced + 1
    """)
    trace.assert_finished()
    assert not trace.is_made_up("small") and not trace.is_made_up("ids")
    assert trace.is_made_up("derived")


def test_a_remembered_result_tells_an_integer_from_a_float(record):
    trace = record("""
        mask = torch.ones(1 << 25, dtype=torch.int8)
        whole, fractional = mask * 1, mask * 1.0
    """)
    assert trace.held("whole") == {"i8[33554432]"}
    assert trace.held("fractional") == {"f32[33554432]"}


@pytest.mark.parametrize(
    "statement", ["big.add_(torch.empty(2, 1024, 1024))", "big @ big.half()", "big @ big[1:]"]
)
def test_shape_only_tensors_raise_where_real_ones_would(record, statement):
    trace = record(f"big = torch.empty(1024, 1024)\n{statement}")
    assert [fact["source"] for fact in trace.facts("exception")] == [statement]


def test_a_failure_that_made_up_numbers_cause_says_so(record):
    trace = record("""
        mean = torch.randn(1024, 1024).mean().item()
        assert abs(mean) < 0.1
    """)
    assert trace.facts("exception")[0]["after_made_up"]


def test_ranks_draw_different_numbers_unless_they_are_seeded(record):
    def draws(rank):
        trace = record("torch.rand(2)\ntorch.manual_seed(0)\ntorch.rand(2)", rank=rank)
        return [entry[2] for entry in trace.records if entry[0] == "digest" and entry[3]]

    (unseeded, seeded), (other_unseeded, other_seeded) = draws(0), draws(1)
    assert unseeded != other_unseeded and seeded == other_seeded
