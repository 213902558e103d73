"""What a node does in a round, seen through the simulator."""

import pytest
import torch
from safetensors.torch import load_file
from support import ROOT, log, models, tiny

import peerward
from peerward.core import registry

COMPLETE = {"name": "complete", "nodes": 8}

pytestmark = pytest.mark.usefixtures("no_reports")


@pytest.mark.parametrize("rule", registry.BUILT_IN["defence"])
def test_every_rule_learns_beside_a_nan_sender_and_with_absent_nodes(tmp_path, rule):
    settings = tiny(
        graph=COMPLETE,
        defence={"name": rule, "on_unmet": "fallback"},
        attack={"name": "plugins:Corrupt", "attackers": [0]},
        training={"rounds": 6, "epochs": 2, "lr": 0.02, "participation": 0.75},
    )
    assert peerward.run(settings, tmp_path)["accuracy"] > 80
    assert {(e.data["sender"], e.data["reason"]) for e in log(tmp_path, 3, "dropped")} == {
        (0, "values")
    }
    assert all(
        t.isfinite().all() for t in load_file(tmp_path / "nodes/3/model.safetensors").values()
    )


@pytest.mark.parametrize("attack", ["label-flip", "sign-flip", "gaussian", "ipm", "stale-bomb"])
def test_ward_refuses_byzantine_neighbours_and_no_honest_ones(tmp_path, attack):
    settings = tiny(
        task={"name": "digits"},
        graph={"name": "complete", "nodes": 4},
        defence="ward",
        attack={"name": attack, "attackers": [3], "start": 2},
        training={"rounds": 3, "epochs": 2},
    )
    assert peerward.run(settings, tmp_path)["honest_refused"] == 0
    first, *_, last = filter(
        None, (e.data["neighbours"].get("3") for e in log(tmp_path, 0, "round"))
    )
    assert not first["refused"] and last["refused"] and last["weight"] == 0


def test_a_rule_gets_its_graph_neighbours_states_and_no_others(tmp_path):
    peerward.run(
        tiny(graph={"name": "ring", "nodes": 6}, defence={"name": "plugins:Spy"}), tmp_path
    )
    assert [event.data["senders"] for event in log(tmp_path, 0, "spied")] == [[1, 5]] * 3


def test_the_oracle_is_untouched_by_any_attack(tmp_path):
    for attack in ("ipm", "gaussian"):
        peerward.run(
            tiny(defence="oracle", attack={"name": attack, "attackers": [2]}), tmp_path / attack
        )
    a, b = models(tmp_path / "ipm"), models(tmp_path / "gaussian")
    assert a.pop("2") != b.pop("2") and a == b


def test_absent_nodes_neither_train_nor_send_and_still_mix(tmp_path):
    peerward.run(tiny(graph=COMPLETE, training={"rounds": 1, "participation": 0.25}), tmp_path)
    rounds = [log(tmp_path, node, "round")[0].data for node in range(8)]
    assert (
        sum("loss" in data for data in rounds)
        == sum(data["bytes_sent"] > 0 for data in rounds)
        == 2
    )
    weights = [
        load_file(tmp_path / f"nodes/{node}/model.safetensors")["0.weight"] for node in range(8)
    ]
    assert all(torch.equal(weights[0], each) for each in weights)


def test_a_cache_keeps_a_stale_bomb_and_a_plain_rule_forgets_it(tmp_path):
    for cache in (False, True):
        defence, attack = {"name": "mean", "cache": cache}, {"name": "stale-bomb", "attackers": [1]}
        peerward.run(tiny(defence=defence, attack=attack), tmp_path / str(cache))
        heard = ["1" in e.data["neighbours"] for e in log(tmp_path / str(cache), 0, "round")]
        assert heard == [True, cache, cache]


@pytest.mark.parametrize(
    ("how", "detail"), [("shape", "bytes"), ("variance", "variance"), ("1e30", "limit")]
)
def test_a_shrunken_neighbourhood_falls_back_in_the_log(tmp_path, how, detail):
    settings = tiny(
        graph={"name": "complete", "nodes": 5},
        defence={"name": "krum", "f": 1},
        attack={"name": "plugins:Corrupt", "attackers": [4], "how": how},
    )
    peerward.run(settings, tmp_path)
    assert detail in log(tmp_path, 0, "dropped")[0].data["detail"]
    assert log(tmp_path, 0, "missing")[0].data == {"sender": 4, "reason": "invalid"}
    assert (
        "needs 5 inputs and has 4; fell back to f=0" in log(tmp_path, 0, "warning")[0].data["text"]
    )


def test_training_that_diverges_is_undone(tmp_path):
    peerward.run(
        tiny(training={"rounds": 1, "epochs": 5, "optimizer": "sgd", "lr": 1e30}), tmp_path
    )
    assert "undone" in log(tmp_path, 0, "warning")[0].data["text"]


def test_each_node_can_have_its_own_start(tmp_path):
    for same in (True, False):
        training = {"rounds": 1, "lr": 1e-30, "same_init": same}
        peerward.run(tiny(defence="alone", training=training), tmp_path / str(same))
        a, b = (
            load_file(tmp_path / f"{same}/nodes/{n}/model.safetensors")["0.weight"] for n in (0, 1)
        )
        assert torch.equal(a, b) == same


def test_the_worked_examples(tmp_path):
    def accuracy(name, **overrides):
        overrides["transport"] = "memory"
        return peerward.run(ROOT / "examples/own.yaml", tmp_path / name, overrides=overrides)[
            "accuracy"
        ]

    assert accuracy("own") > 90 > accuracy("mean", defence="mean")
