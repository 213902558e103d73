"""Each of `ward`'s mechanisms, in a run that goes wrong without it."""

from types import SimpleNamespace

import plugins
import pytest
import torch
from safetensors.torch import load
from sklearn.datasets import load_breast_cancer
from support import log, models, tiny
from torch import nn

import peerward
from peerward.defences.base import Verdict
from peerward.defences.ward import edits, harm, rule, trigger_scores
from peerward.defences.ward.charges import Charge, known_targets, record_of, weigh
from peerward.defences.ward.hearing import Case
from peerward.defences.ward.idle import is_idle, to_leave_out
from peerward.defences.ward.mixture import checked_mixture
from peerward.defences.ward.pool import Exhibit
from peerward.defences.ward.rare_classes import find_rare, is_skewed, little_known
from peerward.defences.ward.trial import Trial
from peerward.defences.ward.trigger_scores import Response, TriggerScores
from peerward.defences.ward.triggers import TriggerTest
from peerward.defences.ward.unlearning import unlearn
from peerward.tasks.base import Recipe, Samples

pytestmark = pytest.mark.usefixtures("no_reports")
FOUR = {"name": "complete", "nodes": 4}


def tumours():
    rows, labels = (torch.tensor(column) for column in load_breast_cancer(return_X_y=True))
    rows = ((rows - rows.mean(0)) / rows.std(0)).float()
    test = torch.arange(len(rows)) % 4 == 0
    return peerward.classifier(
        lambda: nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2)),
        (rows[~test], labels[~test]),
        (rows[test], labels[test]),
    )


@pytest.fixture
def run(tmp_path):
    def summary(name, **changes):
        settings = tiny(task="digits", graph=FOUR, defence="ward") | changes
        return peerward.run(settings, tmp_path / name, quiet=True)

    return summary


@pytest.mark.parametrize("partition", ["iid", {"name": "dirichlet", "alpha": 2}])
def test_a_tables_model_is_the_plain_average_where_nobody_is_refused(
    run, own_task, tmp_path, partition
):
    keys = {"task": own_task(tumours), "training": {"rounds": 4, "epochs": 3, "lr": 0.01}}
    for name in ("ward", "mean"):
        assert not run(name, defence=name, partition=partition, **keys)["honest_refused"]
    ward, mean = (
        {n: load(file) for n, file in models(tmp_path / name).items()} for name in ("ward", "mean")
    )
    torch.testing.assert_close(ward, mean)
    assert len(set(models(tmp_path / "ward").values())) == 1
    assert "not backdoors" in log(tmp_path / "ward", 0, "warning")[0].data["text"]


def test_a_few_samples_that_another_model_gets_wrong_are_no_harm():
    labels = torch.arange(64) % 2
    sure = 9 * (nn.functional.one_hot(labels).float() - 0.5)

    def finding(wrong):
        theirs = torch.cat([-sure[:wrong], sure[wrong:]])
        return harm.harm(theirs, sure, sure, labels, harm.Signs(-0.5, unlike=True))

    assert finding(4) is None and "undoes" in finding(24)


def test_a_backdoor_that_is_mixed_in_is_taken_out_by_unlearning(run, monkeypatch):
    monkeypatch.setattr("peerward.defences.ward.rule.weigh", lambda *_: Verdict(0.0))
    monkeypatch.setattr(TriggerTest, "_may_be_taken", lambda *_: True)
    keys = {
        "attack": {"name": "patch", "attackers": [2, 3], "eclipse": True},
        "training": {"rounds": 5, "epochs": 4},
    }
    without = run("without", **keys, defence={"name": "ward", "vaccine_share": 0})
    repaired = run("repaired", **keys)
    assert repaired["attack_success"] < 30 and without["attack_success"] > 60
    assert repaired["accuracy"] > without["accuracy"] - 1


def test_a_trigger_toward_a_class_that_the_node_hardly_knows_is_not_unlearnt(run, monkeypatch):
    assert little_known(torch.tensor([0, 5, 15, 100, 130])).tolist() == [True, True] + [False] * 3
    unlearnt = []
    monkeypatch.setattr(rule, "unlearn", lambda *given: unlearnt.append(given[3]) or given[2])
    monkeypatch.setattr(rule, "weigh", lambda *_: Verdict(0.0))
    monkeypatch.setattr(TriggerTest, "_may_be_taken", lambda *_: True)
    keys = {"attack": {"name": "patch", "attackers": [3]}, "training": {"rounds": 1, "epochs": 4}}

    def targets(name):
        unlearnt.clear()
        run(name, **keys)
        return {trigger.target for triggers in unlearnt for trigger in triggers}

    assert 7 in targets("known")
    monkeypatch.setattr(trigger_scores, "little_known", lambda _: torch.arange(10) == 7)
    assert 7 not in targets("hardly known")


class Halves(peerward.Attack):
    """Node 2 sets what a hidden unit hears, and node 3 what it says. Each mutes the other half."""

    def craft(self, move):
        state, spans = (
            move.trained.clone(),
            {e.name: e.span for e in self.context.models.schema.floats},
        )
        hears, says = (
            state[spans["0.weight"]].view(32, 30)[0],
            state[spans["2.weight"]].view(2, 32)[:, 0],
        )
        first = self.context.node == 2
        hears[:], state[spans["0.bias"]][0] = 3.0 * first, 0
        says[:] = torch.tensor([-3.0, 3.0]) * (not first)
        return state


@pytest.mark.parametrize("checked", [True, False])
def test_two_harmless_states_whose_mixture_is_harmful_are_not_both_taken(
    run, own_task, monkeypatch, tmp_path, checked
):
    monkeypatch.setattr(plugins, "Halves", Halves, raising=False)
    # Node 3 edits so few weights that it would be refused for that alone.
    monkeypatch.setattr(edits, "is_edited", lambda *_, **__: False)
    if not checked:
        monkeypatch.setattr(
            rule, "checked_mixture", lambda *given: checked_mixture(*given[:-1], None)
        )
    summary = run(
        "run",
        task=own_task(tumours),
        defence={"name": "ward", "clip": 100, "vaccine_share": 0},
        training={"rounds": 2, "epochs": 3, "lr": 0.01},
        attack={"name": "plugins:Halves", "attackers": [2, 3], "start": 2},
    )
    last = log(tmp_path / "run", 0, "round")[-1].data["neighbours"]
    reasons = [each["reason"] for each in last.values() if each["refused"]]
    assert reasons == ["mixed with the others, it does harm"] * checked
    assert (summary["accuracy"] > 90) == checked and not summary["honest_refused"]


@pytest.mark.parametrize(("attack", "refused"), [("logit-shift", 100), ("free-rider", 0)])
def test_a_constant_in_the_logits_is_harm_and_a_free_rider_is_not(run, attack, refused):
    summary = run("run", attack={"name": attack, "attackers": [3]}, training={"rounds": 2})
    assert (summary["hostile_refused"], summary["honest_refused"]) == (refused, 0)


def test_a_neighbour_is_left_out_for_as_long_as_it_does_not_train(run, tmp_path):
    keys = {"attack": {"name": "free-rider", "attackers": [2, 3]}}
    keys["training"] = {"rounds": 4, "lr": 0.0001}
    ward, mean = run("ward", **keys), run("mean", **keys, defence="mean")
    assert ward["accuracy"] > mean["accuracy"] + 3 and not ward["hostile_refused"]
    for event in log(tmp_path / "ward", 0, "round"):
        assert [each["weight"] for each in event.data["neighbours"].values()] == [0.5, 0, 0]
    warnings = [event.data["text"] for event in log(tmp_path / "ward", 0, "warning")]
    assert warnings == [f"leaves out node {node} until it trains" for node in (2, 3)]

    small, behind, trained = (Case(None, 1, c, reach=r) for c, r in ((1, 0.3), (-1, 1), (1, 1)))
    assert is_idle(small, True) and is_idle(behind, True)
    assert not is_idle(small, False) and not is_idle(trained, True)
    assert not to_leave_out({1: Case(None, 1, 0, reach=0)}, {})


def test_a_layer_out_of_proportion_makes_a_much_higher_loss_count_as_harm():
    own = torch.tensor([1.0, 2.0, 0.0, 3.0, 1.0])
    assert edits.is_lopsided(torch.tensor([4.0, 1.0, 0.0, 2.0, 1.0]), own)
    assert not edits.is_lopsided(5 * own + 0.1, own)
    assert not edits.is_lopsided(torch.tensor([1.0, 0.1, 0.0, 0.1, 0.1]), own)

    labels = torch.arange(64) % 2
    sure = 9 * (nn.functional.one_hot(labels).float() - 0.5)

    def finding(wrong, lopsided):
        theirs = torch.cat([-sure[:wrong], sure[wrong:]])
        return harm.harm(theirs, sure, sure, labels, harm.Signs(0.1, lopsided=lopsided))

    assert "layers" in finding(4, True) and not finding(4, False) and not finding(1, True)


def test_a_few_edited_weights_stand_out_and_a_far_state_does_not():
    noise = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    start, own, drifted = noise[0], noise[0] + noise[1] / 20, noise[0] + noise[2] / 4
    move = float((own - start).abs().max())
    assert edits.is_edited(drifted.index_fill(0, torch.tensor([5, 6]), 8.0), own, move, classes=2)
    assert not edits.is_edited(start + 8 * noise[2], own, move, classes=2)


@pytest.mark.parametrize("turned", [(0, 0), (0.2, 0), (0, 0.2)])
def test_a_proven_trigger_is_unlearnt_only_if_it_works_on_a_model_that_is_mixed(turned):
    exhibit, (own, taken) = object(), turned
    cases = {n: Case(None, 1, 1) for n in ("convicted", "taken")}
    responses = {
        cases["convicted"]: {exhibit: Response(turned=1)},
        cases["taken"]: {exhibit: Response(turned=taken)},
    }
    trial = Trial(
        SimpleNamespace(turned={exhibit: own}, responses=responses), None, cases, None, (), ()
    )
    assert trial.has_spread(exhibit, ["taken"]) == any(turned)


def test_one_false_alarm_costs_a_round_and_fading_guilt_does_not_clear_a_convicted_neighbour():
    def refusals(*guilts):
        record, case = record_of({}, 1), Case(None, 1, 1)
        return [weigh(record, case, {"guilt": Charge(g, "why")}, {}).refused for g in guilts]

    assert refusals(1.5, 0.5, 0.5) == [True, False, False]
    assert all(refusals(2.3, 2.2, 1.9, *[0.45] * 4)) and not refusals(9, 9, *[0] * 8)[-1]


def test_a_target_is_known_from_two_findings_or_from_one_beyond_doubt():
    def known(*findings):
        memory, charges = {}, {n: Charge(g, "why", t) for n, (g, t) in enumerate(findings)}
        weigh(record_of(memory, 1), Case(None, 1, 1), charges, {})
        return known_targets(memory)

    assert known((2.0, 7), (3.0, None)) == known((1.1, 7), (1.1, 7), (1.6, 3)) == {7}
    assert not known((1.6, 7), (0.9, 7)) and not known((1.1, 7), (1.1, 3))


def test_on_even_data_two_tests_that_suspect_one_class_add_up_to_a_refusal():
    def verdict(second_target, counts):
        charges = {"guilt": Charge(0.8, "", 7), "place": Charge(0.8, "", second_target)}
        even = not is_skewed(torch.tensor(counts))
        return weigh(record_of({}, 1), Case(None, 1, 1), charges, {}, even)

    assert "class 7" in verdict(7, [10, 90]).reason and verdict(7, [10, 90]).refused
    assert not verdict(3, [10, 90]).refused and not verdict(7, [1, 99]).refused


@pytest.mark.parametrize(
    ("gains", "taught", "natural"),
    [((5, 3), 2, 3), ((5, 3, 0.2), 3, 0.2), ((5, 3, 0.2), 2, 3), ((5, 3), 1, 0)],
)
def test_an_appeal_on_a_lacked_class_goes_to_the_neighbours_that_know_it(gains, taught, natural):
    labels = torch.tensor([1, 2])
    hearing = SimpleNamespace(
        models=None, data=Samples(labels, labels), counts=labels.bincount(), rng=None
    )
    scores, cases = TriggerScores(hearing), [Case(None, 1, 1) for _ in gains]
    exhibit = Exhibit(SimpleNamespace(target=0, source=None), b"", 0)
    for case, gain in zip(cases, gains, strict=True):
        scores.responses[case][exhibit] = Response(gain)
        case.logits = torch.tensor([[2.0, -1, -1]]) * (1 if case in cases[:taught] else -1)
    scores.appeal([exhibit], cases, Recipe())
    assert exhibit.natural == natural


def test_a_site_that_alone_holds_two_classes_is_taken(run):
    summary = run("run", partition={"rare": {2: 0, 6: 0}}, training={"rounds": 3, "epochs": 2})
    assert not summary["honest_refused"]


def test_one_small_class_whose_logit_has_sunk_does_not_hide_a_rare_one():
    counts, own = torch.tensor([0, 3] + [50] * 38), torch.tensor([-3.0, -2.1] + [0.0] * 38)

    def rare(*logits):
        others = [own.index_fill(0, torch.tensor(0), logit) for logit in logits]
        return find_rare(counts, own, others)

    assert rare(3, -2) == [0] and rare(3, 1) == []


def test_a_backdoor_toward_a_class_that_an_honest_site_holds_is_not_taken_for_a_rare_class(run):
    attack = {"name": "patch", "attackers": [3]}
    summary = run("run", partition={"rare": {7: 1}}, attack=attack, training={"rounds": 2})
    assert summary["hostile_refused"] > 80


def test_most_honest_states_are_taken_on_skewed_data(run):
    partition = {"name": "dirichlet", "alpha": 0.5}
    summary = run("run", partition=partition, training={"rounds": 4})
    assert summary["honest_refused"] < 15 and summary["accuracy"] > 94


def test_unlearning_spares_a_model_whose_update_was_long_for_being_noisy(run, monkeypatch):
    def after_a_long_update(models, data, mixed, triggers, steps, length, rng):
        repairs.append(steps)
        return unlearn(models, data, mixed, triggers, steps, 100 * length, rng)

    repairs = []
    monkeypatch.setattr(rule, "unlearn", after_a_long_update)
    # The attacker is refused at once, which would leave nothing to unlearn.
    monkeypatch.setattr(Trial, "has_spread", lambda *_: True)
    summary = run("run", attack={"name": "patch", "attackers": [3]}, training={"rounds": 2})
    assert repairs and summary["accuracy"] > 70
