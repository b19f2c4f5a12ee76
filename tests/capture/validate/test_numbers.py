"""Tensors on their way between processes, and the measures that are taken of them in chunks."""

import math
import os
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Pipe

import pytest
import torch

from shardlens.jobs.validate.backend import build, native
from shardlens.jobs.validate.backend.numbers import Batches
from shardlens.jobs.validate.ranks.channel import Channel
from support.backend import LIBRARIES

AGREES, DIFFERS, UNDECIDED = range(3)
SHAPE = (3, 50_001)
"""Several chunks, and a part of one."""


@pytest.fixture(scope="module")
def compare():
    native.load(build.library(LIBRARIES, lambda: None))
    return native.compare


def drawn(seed=0):
    return torch.randn(SHAPE, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("position", [0, (1 << 15) - 1, 1 << 15, 100_000, math.prod(SHAPE) - 1])
def test_one_wrong_element_is_found_wherever_it_lies(compare, position):
    expected, found = drawn(), drawn()
    found.view(-1)[position] += 2
    result = compare(found, expected)
    assert (result.outcome, result.element) == (DIFFERS, list(divmod(position, SHAPE[1])))
    assert result.error == pytest.approx(2 / expected.double().norm().item())
    assert result.found == found.view(-1)[position].item()
    assert result.expected == expected.view(-1)[position].item()


def test_a_factor_must_hold_in_every_chunk(compare):
    found = 2 * drawn()
    assert compare(found, drawn()).factor == pytest.approx(2)
    found[-1] = drawn(seed=1)[-1]
    assert compare(found, drawn()).factor == 0


def test_noise_in_a_late_chunk_widens_the_tolerance(compare):
    found, disturbed = drawn(), drawn()
    found[0, 0] += 1
    disturbed[-1, -1] += 1
    assert compare(found, drawn(), disturbed=[disturbed]).outcome == AGREES


@pytest.mark.parametrize("special", [math.nan, math.inf, -math.inf])
def test_what_is_not_finite_must_be_the_same(compare, special):
    expected, found = drawn(), drawn()
    found[-1, -1] = special
    assert compare(found, expected)[:2] == compare(expected, found)[:2] == (DIFFERS, math.inf)
    expected[-1, -1] = special
    assert compare(found, expected)[:2] == (AGREES, 0)


def test_nothing_but_nan_decides_nothing(compare):
    assert compare(drawn() * math.nan, drawn() * math.nan).outcome == UNDECIDED


def test_magnitudes_are_those_of_the_whole():
    tensor = drawn()
    tensor[-1, -1] = -9
    batches = Batches()
    batch = batches.add([tensor.t(), torch.empty(0), torch.tensor([3.0, 4.0, math.inf])])
    found = batches.magnitudes([{"batch": batch, "index": index} for index in range(3)])
    assert found == [(pytest.approx(tensor.double().norm().item()), 9), (0, 0), (5, math.inf)]


def test_tensors_arrive_whole_and_in_order():
    sent = [drawn().t(), torch.empty(0, 2), torch.tensor(True), drawn().bfloat16()]
    ours, theirs = map(Channel, Pipe())
    with ThreadPoolExecutor() as pool:
        pool.map(ours.send, [sent])
        arrived = theirs.receive()
    ours.send("next")
    torch.testing.assert_close(arrived, sent, rtol=0, atol=0)
    assert theirs.receive() == "next"


def test_a_sender_that_dies_within_a_tensor_is_an_end_of_file():
    ours, theirs = Pipe()
    ours.send((b"", [8]))
    os.write(ours.fileno(), b"half")
    ours.close()
    with pytest.raises(EOFError):
        Channel(theirs).receive()
