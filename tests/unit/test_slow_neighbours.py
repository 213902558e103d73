"""What becomes of a slow neighbour's update in the rounds that it misses."""

import pytest
import torch
from torch import nn

from peerward.core.state import Schema
from peerward.defences.base import Decision, Round, Verdict
from peerward.defences.slow_neighbours import SlowNeighbours

ZERO, UPDATE = torch.zeros(4), torch.tensor([4.0, 0, 0, 0])


@pytest.fixture
def slow():
    """Node 1 has missed two rounds, and has then had a quarter of the mix."""
    slow = SlowNeighbours(Schema(nn.Linear(2, 2, bias=False)), longest=5)
    for _ in range(2):
        assert without_it(slow) == [0] * 4
    arrives(slow, Verdict(0.25))
    return slow


def arrives(slow, verdict):
    decision = Decision(UPDATE * verdict.weight, {1: verdict})
    assert torch.equal(
        slow.adjust(Round(1, ZERO, ZERO, {1: UPDATE}), decision, []), decision.vector
    )


def without_it(slow, move=ZERO, absent=(1,)):
    return slow.adjust(Round(1, ZERO, move, {}), Decision(move), absent).tolist()


def test_its_update_is_added_for_as_many_rounds_as_it_took(slow):
    assert [without_it(slow)[0] for _ in range(4)] == pytest.approx([1, 1, 0, 0])


def test_training_loses_only_what_opposes_it_and_not_for_ever(slow):
    moves = [without_it(slow, torch.tensor([-3.0, 2, -1, 1])) for _ in range(6)]
    assert moves[2] == moves[4] == [0, 2, -1, 1] and moves[5] == [-3, 2, -1, 1]


@pytest.mark.parametrize("then", ["is refused", "is down", "keeps up"])
def test_nothing_is_kept_of_a_neighbour_that(slow, then):
    if then == "is refused":
        without_it(slow), arrives(slow, Verdict(0.0, True))
    else:
        without_it(slow, absent=()) if then == "is down" else arrives(slow, Verdict(0.25))
    assert without_it(slow, -UPDATE) == (-UPDATE).tolist()
