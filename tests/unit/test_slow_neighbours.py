"""What becomes of a slow neighbour's update in the rounds that it misses."""

from dataclasses import replace

import pytest
import torch
from support import tiny, trainers_for
from torch import nn

from peerward.core.state import Schema
from peerward.defences.base import Decision, Round, Verdict
from peerward.defences.slow_neighbours import SlowNeighbours
from peerward.tasks.base import Samples

ZERO, UPDATE = torch.zeros(4), torch.tensor([4.0, 0, 0, 0])


@pytest.fixture
def slow():
    """Node 1 has missed two rounds, and has then had a quarter of the mix."""
    slow = SlowNeighbours([1], Schema(nn.Linear(2, 2, bias=False)), longest=5)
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


def test_a_site_that_is_not_named_is_mixed_once():
    slow = SlowNeighbours([2], Schema(nn.Linear(2, 2, bias=False)), longest=5)
    without_it(slow), arrives(slow, Verdict(0.25))
    assert without_it(slow, -UPDATE) == (-UPDATE).tolist()


@pytest.mark.parametrize("then", ["is refused", "is down", "keeps up"])
def test_nothing_is_kept_of_a_neighbour_that(slow, then):
    if then == "is refused":
        without_it(slow), arrives(slow, Verdict(0.0, True))
    else:
        without_it(slow, absent=()) if then == "is down" else arrives(slow, Verdict(0.25))
    assert without_it(slow, -UPDATE) == (-UPDATE).tolist()


@pytest.mark.parametrize(("named", "every"), [([], 5), ([3], 5), ([3], 15)])
def test_under_ward_the_others_learn_the_classes_of_a_named_site_only(named, every):
    """Node 3 alone holds two classes, and sends once in some rounds. One node stands for all."""
    network, graph = {"quorum": 0.5, "slow_sites": named}, {"name": "complete", "nodes": 4}
    training = {"epochs": 1, "lr": 0.002}
    settings = tiny(task="digits", defence="ward", graph=graph, network=network, training=training)
    trainers = trainers_for(settings)
    everything = Samples.joined([each.data for each in trainers])
    owners = torch.where(everything.labels >= 8, 3, torch.arange(len(everything)) % 4)
    trainers = [replace(each, data=everything[owners == n]) for n, each in enumerate(trainers)]
    peer, refusals = trainers[0].node, []
    vars(peer.context)["data"], mixed = trainers[0].data, peer.state.vector

    def trained(node, start):
        trainers[node].node.state = replace(peer.state, vector=start)
        return trainers[node].train(1, trainers[node].recipe, None)[0].vector

    last_heard = mixed
    for number in range(1, 6 * every - 1):
        inbox = {node: trained(node, mixed) for node in (1, 2)}
        if number % every == 0:
            inbox[3], last_heard = mixed + trained(3, last_heard) - last_heard, mixed
        with peer.spec.models.auditing():
            decision = peer.memory.mixer.mix(
                Round(number, mixed, trained(0, mixed), inbox), [], False
            )
        mixed = decision.vector
        refusals += [decision.verdicts[3].refused] if 3 in inbox else []
    rare = trainers[3].data[trainers[3].data.labels >= 8]
    answers = peer.spec.models.logits(peer.spec.models.load(mixed), rare).argmax(1)
    recall = float((answers == rare.labels).float().mean())
    assert (recall > 0.7 and not any(refusals)) if named else recall < 0.2
