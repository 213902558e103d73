"""What `ward` does with a neighbour that spoils the task, lies far away, or does not train."""

import pytest
import torch
from support import log
from torch import nn
from ward_support import digit_rows, verdicts

import peerward
from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.harm import Harm
from peerward.auditing.run import audit
from peerward.core.state import generator
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.tasks.working_models import WorkingModels

LABELS = torch.arange(64) % 2
# By sample and class, logits that give each sample its label.
RIGHT = nn.functional.one_hot(LABELS).float() - 0.5


def findings(own_task, start, own, suspects, labels=LABELS, far=()):
    """What `harm` finds in linear models of two classes. Each sample has an input of its own."""
    width = len(start) // 2
    train, test = ((torch.eye(len(LABELS), width), each) for each in (labels, LABELS))
    task = own_task(lambda: peerward.classifier(lambda: nn.Linear(width, 2, False), train, test))
    workload = load_workload(load({"task": task}))
    models = WorkingModels(workload.build_model(), workload.objective)
    comparison = Comparison(models, workload.train, own, suspects, generator(0), start)
    comparison.far.update(far)
    return [report.finding for report in audit(comparison, [Harm()]).values()]


@pytest.mark.parametrize(("attack", "refused"), [("logit-shift", 100), ("free-rider", 0)])
def test_a_constant_in_the_logits_is_harm_and_a_free_rider_is_not(run_ward, attack, refused):
    summary = run_ward(attack={"name": attack, "attackers": [3]}, training={"rounds": 2})
    assert (summary["hostile_refused"], summary["honest_refused"]) == (refused, 0)


@pytest.mark.parametrize(("wrong", "is_harm"), [(4, False), (24, True)])
def test_a_few_samples_that_another_model_gets_wrong_are_no_harm(own_task, wrong, is_harm):
    """In 64 inputs that no sample uses, the two updates are opposed."""
    sure = 9 * RIGHT

    def state(logits, unused):
        return torch.cat([logits, torch.full((64, 2), unused)]).T.flatten()

    suspects = {1: state(torch.cat([-sure[:wrong], sure[wrong:]]), -4.0)}
    own, start = state(sure, 4.0), state(sure, 0.0)
    (finding,) = findings(own_task, start, own, suspects)
    assert bool(finding) == is_harm, finding


@pytest.mark.parametrize(
    ("learnt", "kept", "is_harm"), [(64, 18, False), (40, 18, True), (40, 0, True)]
)
def test_a_model_that_forgot_some_samples_is_harm_if_the_average_forgets_too(
    own_task, learnt, kept, is_harm
):
    """The node knew 40 of 64 samples and has now `learnt` some. The suspect has `kept` a few."""

    def knowing(count):
        return (4 * RIGHT * (torch.arange(64) < count)[:, None]).T.flatten()

    (finding,) = findings(own_task, knowing(40), knowing(learnt), {1: knowing(kept)})
    assert finding == is_harm * "it knows far less than the other models"


@pytest.mark.parametrize("has_honest_neighbour", [True, False])
def test_overconfidence_hides_lost_skill_only_from_the_start(own_task, has_honest_neighbour):
    """Scaled down, a model that is very sure and often wrong seems as good as the node's start."""
    right = 2 * RIGHT
    start, too_sure = right.T.flatten(), 4 * torch.cat([-right[:14], right[14:]]).T.flatten()
    suspects = {1: too_sure} | ({2: start} if has_honest_neighbour else {})
    first, *others = findings(own_task, start, 1.1 * start, suspects)
    assert first == has_honest_neighbour * "it knows far less than the other models"
    assert not any(others)


@pytest.mark.parametrize(
    ("offset", "spread", "is_harm"),
    [(4, 3, False), (4, 12, True), (0.1, 2, False), (0.1, 12, True)],
)
def test_a_node_of_one_class_lets_a_far_model_add_no_more_than_an_untrained_loss(
    own_task, offset, spread, is_harm
):
    """The node gives every sample one answer. The suspect's answers vary with the sample."""
    own = torch.tensor([0.0, offset]).expand(64, 2).T.flatten()
    suspects = {1: (spread * RIGHT).T.flatten()}
    (finding,) = findings(own_task, 0.9 * own, own, suspects, torch.ones_like(LABELS), far=[1])
    assert bool(finding) == is_harm, finding


def test_a_node_of_one_class_accepts_an_update_toward_the_other(own_task):
    own = torch.tensor([0.0, 2.0]).expand(64, 2).T.flatten()
    suspects = {1: (2 * RIGHT).T.flatten() - own}
    assert findings(own_task, 0 * own, own, suspects, torch.ones_like(LABELS)) == [""]


@pytest.mark.parametrize(("offset", "sites_differ"), [(3, True), (0.8, False), (0, False)])
def test_a_site_that_knows_only_one_class_is_harm_only_among_sites_that_are_alike(
    own_task, offset, sites_differ
):
    def state(sure, offset):
        return (sure * RIGHT + torch.tensor([offset, 0.0])).T.flatten()

    suspects = {1: state(0, 4), 2: state(2, -offset), 3: state(2, offset)}
    first, *others = findings(own_task, state(2, 0), state(2.2, 0), suspects)
    assert first == (not sites_differ) * "it knows far less than the other models"
    assert not any(others)


def test_flipped_labels_are_refused_while_the_model_still_learns_quickly(run_ward):
    keys = {"attack": {"name": "label-flip", "attackers": [3]}}
    keys["training"] = {"rounds": 4, "epochs": 1}
    runs = [run_ward(str(seed), seed=seed, **keys) for seed in range(2)]
    assert all(run["hostile_refused"] > 50 and not run["honest_refused"] for run in runs)


def test_a_neighbour_is_left_out_for_as_long_as_it_does_not_train(run_ward, tmp_path):
    keys = {"attack": {"name": "free-rider", "attackers": [2, 3]}}
    keys["training"] = {"rounds": 4, "lr": 0.0001}
    ward, mean = run_ward("ward", **keys), run_ward("mean", **keys, defence="mean")
    assert ward["accuracy"] > mean["accuracy"] + 3 and not ward["hostile_refused"]
    for event in log(tmp_path / "ward", 0, "round"):
        assert [each["weight"] for each in event.data["neighbours"].values()] == [0.5, 0, 0]
    warnings = [event.data["text"] for event in log(tmp_path / "ward", 0, "warning")]
    assert warnings == [f"leaves out node {node} until it trains" for node in (2, 3)]


class Late(peerward.Attack):
    """Trains from the third round on."""

    def craft(self, move):
        return move.trained if move.number > 2 else move.start


@pytest.mark.parametrize(("nodes", "shares"), [(3, [0, 0, 1 / 3]), (2, [0.5] * 3)])
def test_an_idle_neighbour_is_mixed_once_it_trains_or_if_it_is_the_only_link(
    run_ward, monkeypatch, tmp_path, nodes, shares
):
    monkeypatch.setattr("plugins.Late", Late, raising=False)
    run_ward(
        task="ward_support:tumours",
        graph={"name": "complete", "nodes": nodes},
        attack={"name": "plugins:Late", "attackers": [1]},
        defence={"name": "ward", "mode": "watch"},
    )
    found = [each["weight"] for each in verdicts(tmp_path / "run", 1)]
    assert found == pytest.approx(shares, abs=1e-4)


def test_a_node_with_ten_samples_keeps_out_noise(run_ward, tmp_path):
    run_ward(
        task={"name": "plugins:blobs", "train_size": 40},
        graph={"name": "ring", "nodes": 4},
        attack={"name": "gaussian", "attackers": [1], "scale": 400},
    )
    noise, honest = (verdicts(tmp_path / "run", node)[0] for node in (1, 3))
    assert noise["refused"] and noise["weight"] == 0 and noise["scores"]["clipping"] < 0.03
    assert honest["weight"] == 0.5


def test_a_wide_clipping_radius_does_not_hide_a_far_state(run_ward, tmp_path):
    run_ward(
        attack={"name": "gaussian", "attackers": [3], "scale": 400},
        defence={"name": "ward", "clip": 1e6},
        training={"rounds": 1},
    )
    (verdict,) = verdicts(tmp_path / "run", 3)
    assert verdict["scores"]["clipping"] == 1 and "it is far" in verdict["reason"]


class InTheHead(peerward.Attack):
    """Trains, and then moves its last matrix backwards, by twice the length of its whole update."""

    def craft(self, move):
        state, head = move.trained.clone(), self.context.models.schema.floats[-2].span
        update = move.trained - move.start
        state[head] -= update[head] / update[head].norm() * 2 * update.norm()
        return state


def test_a_long_move_in_a_small_layer_is_clipped(run_ward, own_task, monkeypatch, tmp_path):
    def network():
        return nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 2))

    rows, labels = digit_rows()
    data = rows[:800], labels[:800] % 2
    monkeypatch.setattr("plugins.InTheHead", InTheHead, raising=False)
    run_ward(
        task=own_task(lambda: peerward.classifier(network, data, data)),
        attack={"name": "plugins:InTheHead", "attackers": [3]},
        training={"rounds": 1, "lr": 0.01},
    )
    factors = [verdicts(tmp_path / "run", node)[0]["scores"]["clipping"] for node in (1, 2, 3)]
    assert factors[:2] == [1, 1] and factors[2] < 0.9
