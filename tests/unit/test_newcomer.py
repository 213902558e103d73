"""How a node that joins late, under `ward`, picks its first model."""

from dataclasses import replace

import pytest
import torch
from support import tiny, trainers_for

from peerward.defences.base import Round

HOSTILE = 1


@pytest.fixture(scope="module", params=["patch"])
def scene(request):
    """The newcomer's peer, and the states of three nodes that have trained together."""
    attack, graph = (
        {"name": request.param, "attackers": [HOSTILE]},
        {"name": "complete", "nodes": 4},
    )
    new, *rest = trainers_for(
        tiny(task="digits", defence="ward", attack=attack, graph=graph, training={"epochs": 3})
    )
    for number in range(1, 4):
        states = {}
        for each in rest:
            attack = getattr(each.peer, "attack", None)
            states[each.peer.id] = each.train(number, each.recipe, attack)[0]
        for each in rest:
            each.peer.state = replace(states[2], vector=(states[2].vector + states[3].vector) / 2)
    return new.peer, {node: state.vector for node, state in states.items()}


def choose(peer, inbox, rounds=1):
    rule, own = type(peer.rule)(peer.rule.options, peer.context), peer.state.vector
    with peer.spec.models.auditing():
        view = Round(4, own, own, inbox, counted=False, newcomer=True)
        return [rule.mix(view) for _ in range(rounds)]


# Beside the model with `blend`, the clean one has the higher guilt.
@pytest.mark.parametrize(
    ("scene", "honest"), [("patch", [2]), ("patch", [2, 3]), ("blend", [2])], indirect=["scene"]
)
def test_it_takes_the_clean_models_and_not_the_backdoored_one(scene, honest):
    peer, states = scene
    (decision,) = choose(peer, {node: states[node] for node in (HOSTILE, *honest)})
    assert decision.verdicts[HOSTILE].refused and "class 7" in decision.verdicts[HOSTILE].reason
    assert torch.allclose(decision.vector, sum(states[node] for node in honest) / len(honest))


def test_with_one_state_it_waits_for_a_second_and_then_says_so(scene):
    peer, states = scene
    *waiting, last = choose(peer, {2: states[2]}, rounds=4)
    assert all(decision.vector is peer.state.vector for decision in waiting)
    assert last.vector is states[2] and "nothing to test against" in last.notes[0][1]["text"]
