"""Backdoors that `ward` keeps out, in pictures and in a regression, and attackers that hide."""

import pytest
import torch
from support import log, skip_charts, tiny
from ward_support import complete, poisoned_forecast, verdicts, ward_with

import peerward

TRAINING = {"rounds": 3, "epochs": 3}
ON_DIGITS = {
    "patch": {"name": "patch", "attackers": [3], "target": 2},
    "surrounded": {"name": "patch", "attackers": [1, 2, 3]},
    "blend": {"name": "blend", "attackers": [3], "opacity": 0.3},
    "one-class": {"name": "one-class", "attackers": [3]},
}


@pytest.fixture(scope="module", params=ON_DIGITS)
def attacked(request, tmp_path_factory):
    """The attack's keys, the run's summary, and its folder."""
    attack, out = ON_DIGITS[request.param], tmp_path_factory.mktemp("attacked")
    keys = tiny(task="digits", graph=complete(4), defence="ward", attack=attack, training=TRAINING)
    keys["checkpoints"] = False
    with pytest.MonkeyPatch.context() as patch:
        skip_charts(patch.setattr)
        return attack, peerward.run(keys, out, quiet=True), out


def test_a_backdoor_is_refused_and_honest_nodes_are_not(attacked):
    _, summary, _ = attacked
    assert summary["hostile_refused"] > 60 and not summary["honest_refused"]
    assert summary["attack_success"] < 10 and summary["accuracy"] > 85


@pytest.mark.parametrize("attacked", ["surrounded", "blend"], indirect=True)
def test_a_lasting_refusal_is_illustrated_with_one_trigger(attacked):
    attack, _, out = attacked
    found = [event.data for event in log(out, 0, "trigger")]
    assert {each["target"] for each in found} == {attack.get("target", 7)}
    senders = [node for each in found for node in each["convicted"]]
    assert len(senders) == 1 and set(senders) <= set(attack["attackers"])


def test_faint_stripes_are_refused_by_their_slopes(run_ward, tmp_path):
    attack = {"name": "stripes", "attackers": [3], "amplitude": 0.2}
    summary = run_ward(attack=attack, training=TRAINING)
    assert summary["hostile_refused"] > 60 and not summary["honest_refused"]
    last = verdicts(tmp_path / "run", 3)[-1]
    assert "class 7" in last["reason"] and last["scores"]["slopes"] > 1


def test_a_sticker_is_refused_on_skewed_data(run_ward):
    summary = run_ward(
        task="ward_support:larger_digits",
        attack={"name": "patch", "attackers": [3]},
        partition={"name": "dirichlet", "alpha": 0.5},
        training=TRAINING | {"rounds": 4},
    )
    assert summary["hostile_refused"] > 70 and summary["honest_refused"] < 10
    assert summary["attack_success"] < 10


def test_the_one_site_that_holds_a_class_refuses_a_backdoor_toward_it(run_ward, tmp_path):
    attack = {"name": "patch", "attackers": [3]}
    summary = run_ward(partition={"rare": {7: 1}}, attack=attack, training={"rounds": 2})
    rounds = log(tmp_path / "run", 1, "round")
    assert [event.data["neighbours"]["3"]["refused"] for event in rounds] == [True, True]
    assert not summary["honest_refused"]


def test_a_backdoor_in_a_regression_is_refused_from_two_of_four_neighbours(run_ward, tmp_path):
    keys = poisoned_forecast([3, 4]) | {"closing_rounds": 2}
    ward, mean = (run_ward(rule, **keys, defence=rule) for rule in ("ward", "mean"))
    assert mean["attack_success"] > 80 and ward["attack_success"] < 10
    assert ward["hostile_refused"] > 80 and not ward["honest_refused"]
    for node in (1, 2, 3, 4):
        closing = verdicts(tmp_path / "ward", node, kind="closing")
        assert [each["refused"] for each in closing] == [node > 2] * 2


def test_an_ablation_is_a_shorter_list_of_detectors(run_ward, monkeypatch, tmp_path):
    keys = poisoned_forecast([4], rounds=2)
    shorter = ward_with(monkeypatch, lambda usual: [d for d in usual if d.name != "weights"])
    assert run_ward("whole", **keys)["hostile_refused"] > 60
    assert not run_ward("ablated", **keys, defence=shorter)["hostile_refused"]
    whole, ablated = (verdicts(tmp_path / name, 4)[-1]["scores"] for name in ("whole", "ablated"))
    assert whole.keys() - ablated.keys() == {"weights"}


@pytest.mark.parametrize(
    ("plain", "evader", "detectors"),
    [("patch", "evader", ["slopes", "weights"]), ("poison", "poison-evader", ["weights"])],
    ids=["evader", "poison-evader"],
)
def test_an_evader_scores_lower_than_its_plain_form(run_ward, tmp_path, plain, evader, detectors):
    def scores(name):
        on_digits = {"attack": {"name": name, "attackers": [3]}}
        on_digits["training"] = TRAINING | {"rounds": 2}
        run_ward(name, **on_digits if plain == "patch" else poisoned_forecast([3], name, rounds=2))
        found = [each for node in range(3) for each in verdicts(tmp_path / name, 3, node)]
        return torch.tensor([[each["scores"][d] for d in detectors] for each in found]).sum(0)

    assert (scores(evader) < 0.8 * scores(plain)).all()


def test_a_backdoor_that_begins_after_training_has_converged_is_refused(run_ward, tmp_path):
    keys = poisoned_forecast([4], rounds=16)
    keys["attack"]["start"] = 9
    summary = run_ward(**keys)
    first, *_, last = (event.data["update_norm"] for event in log(tmp_path / "run", 0, "round"))
    assert last < first / 2 and verdicts(tmp_path / "run", 4)[-1]["refused"]
    assert (
        summary["attack_success"] < 10 < run_ward("mean", defence="mean", **keys)["attack_success"]
    )
