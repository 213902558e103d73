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
            attack = each.attacker and each.attacker.attack
            states[each.node.id] = each.train(number, each.recipe, each.lesson(number, attack))[0]
        for each in rest:
            each.node.state = replace(states[2], vector=(states[2].vector + states[3].vector) / 2)
    return new.node, {node: state.vector for node, state in states.items()}


def fresh_rule(peer, **options):
    return type(peer.rule)(peer.rule.options.model_copy(update=options), peer.context)


def choose(peer, inbox, rounds=1, rule=None):
    rule, own = rule or fresh_rule(peer), peer.state.vector
    with peer.spec.models.auditing():
        view = Round(4, own, own, inbox, counted=False, newcomer=True)
        return [rule.mix(view) for _ in range(rounds)]


@pytest.mark.parametrize(
    ("scene", "honest"), [("patch", [2]), ("patch", [2, 3]), ("blend", [2])], indirect=["scene"]
)
def test_it_takes_the_clean_models_and_not_the_backdoored_one(scene, honest):
    peer, states = scene
    (decision,) = choose(peer, {node: states[node] for node in (HOSTILE, *honest)})
    assert decision.verdicts[HOSTILE].refused and "class 7" in decision.verdicts[HOSTILE].reason
    assert torch.allclose(decision.vector, sum(states[node] for node in honest) / len(honest))


def test_it_remembers_and_shows_what_it_found(scene):
    peer, states = scene
    rule = fresh_rule(peer)
    (decision,) = choose(peer, states, rule=rule)
    assert list(rule.memory["evidence"]) == ["1"] and rule.memory["evidence"]["1"] > 0
    assert [facts["target"] for kind, facts in decision.notes if kind == "trigger"] == [7]


@pytest.mark.parametrize("options", [{"trust": [HOSTILE]}, {"mode": "watch"}])
def test_a_finding_is_reported_and_not_refused_under_trust_or_watch(scene, options):
    peer, states = scene
    inbox = {node: states[node] for node in (HOSTILE, 2)}
    (decision,) = choose(peer, inbox, rule=fresh_rule(peer, **options))
    verdict = decision.verdicts[HOSTILE]
    assert not verdict.refused and verdict.weight == 0.5 and "class 7" in verdict.reason
    assert [facts["sender"] for kind, facts in decision.notes if kind == "unusual"] == [HOSTILE]


def test_a_model_that_knows_nothing_is_refused_and_discredits_no_other(scene):
    peer, states = scene
    (decision,) = choose(peer, {HOSTILE: peer.state.vector, 2: states[2]})
    assert decision.verdicts[HOSTILE].refused and torch.equal(decision.vector, states[2])


def test_with_one_state_it_waits_for_a_second_and_then_says_so(scene):
    peer, states = scene
    *waiting, last = choose(peer, {2: states[2]}, rounds=4)
    assert all(torch.equal(decision.vector, peer.state.vector) for decision in waiting)
    assert torch.equal(last.vector, states[2])
    assert "nothing to test against" in last.notes[0][1]["text"]
