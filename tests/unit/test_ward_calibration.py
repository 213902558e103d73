"""The false positive rate, and tests that a user adds to `ward`."""

import math

import plugins
import pytest
import torch
from support import ROOT, log, tiny, write
from torch import nn
from ward_support import digit_rows, small_network, ward_with

import peerward
from peerward import InputError
from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.weights.detector import Weights
from peerward.core.state import generator
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.tasks.working_models import WorkingModels

pytestmark = pytest.mark.usefixtures("no_reports")
FOUR = {"name": "complete", "nodes": 4}


class Loud(peerward.Attack):
    """Doubles its logits, which changes no answer."""

    def craft(self, move):
        state = move.trained.clone()
        for entry in self.context.models.schema.floats[-2:]:
            state[entry.span] *= 2
        return state


def linear():
    return peerward.classifier(
        lambda: nn.Linear(8, 3), plugins.points(800), plugins.points(30, seed=1)
    )


def test_a_users_test_refuses_what_the_built_in_ones_mostly_take(tmp_path, own_task, monkeypatch):
    monkeypatch.setattr(plugins, "Loud", Loud, raising=False)
    (tmp_path / "own_test.py").write_text((ROOT / "examples/own_test.py").read_text())
    attack = {"name": "plugins:Loud", "attackers": [3]}
    settings = tiny(task=own_task(linear), graph=FOUR, attack=attack, defence={"name": "ward"})
    assert peerward.run(settings, tmp_path / "without", quiet=True)["hostile_refused"] < 50
    settings["defence"]["tests"] = ["own_test:overconfidence"]
    summary = peerward.run(write(tmp_path / "e.yaml", settings), tmp_path / "with", quiet=True)
    assert summary["hostile_refused"] == 100 and summary["honest_refused"] < 10
    verdict = log(tmp_path / "with", 0, "round")[-1].data["neighbours"]["3"]
    assert "own_test:overconfidence" in verdict["reason"]
    assert verdict["scores"]["own_test:overconfidence"] > 1


@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_a_score_of_any_scale_refuses_about_the_rate_that_was_set(tmp_path, monkeypatch, rate):
    noise = torch.Generator().manual_seed(0)
    monkeypatch.setattr(
        plugins, "noise", lambda *_: 500 + 1e3 * torch.randn((), generator=noise), raising=False
    )
    name = ward_with(monkeypatch, lambda usual: [d for d in usual if d.name == "plugins:noise"])
    defence = {"name": name, "tests": ["plugins:noise"], "false_positive_rate": rate}
    graph = {"name": "complete", "nodes": 6}
    peerward.run(tiny(graph=graph, defence=defence, training={"rounds": 8}), tmp_path, quiet=True)
    rounds = [event for node in range(6) for event in log(tmp_path, node, "round")]
    over = [v["scores"]["plugins:noise"] > 1 for e in rounds for v in e.data["neighbours"].values()]
    assert sum(over) / len(over) == pytest.approx(rate, abs=0.02 + rate / 3)


def test_a_higher_rate_raises_the_built_in_detectors_scores(tmp_path):
    def scores(rate):
        defence = {"name": "ward", "false_positive_rate": rate}
        task, ring = {"name": "digits", "train_size": 400}, {"name": "ring", "nodes": 3}
        settings = tiny(task=task, graph=ring, defence=defence, training={"rounds": 1, "epochs": 3})
        peerward.run(settings, tmp_path / str(rate), quiet=True)
        verdicts = log(tmp_path / str(rate), 0, "round")[0].data["neighbours"].values()
        return max((each["scores"] for each in verdicts), key=lambda each: each["weights"])

    low, high = scores(0.001), scores(0.1)
    assert high["weights"] > low["weights"] > 0 and high["slopes"] > low["slopes"] > 0


def test_a_test_gets_batches_that_its_models_take_and_no_neighbour_can_crash_it(
    tmp_path, monkeypatch, bert
):
    def fragile(own, suspect, batches):
        calls.append(suspect(**batches[0]).loss.item())
        # The first four calls are for the node's stand-ins.
        return 1 / 0 if len(calls) == 5 else 0.0

    calls, defence = [], {"name": "ward", "tests": ["plugins:fragile"]}
    monkeypatch.setattr(plugins, "fragile", fragile, raising=False)
    graph, task = {"name": "ring", "nodes": 2}, bert | {"train_size": 96, "test_size": 8}
    peerward.run(tiny(task=task, graph=graph, defence=defence, training={"rounds": 1}), tmp_path)
    # After a failure, the test is tried once on the node's own model.
    assert len(calls) == 11 and all(map(math.isfinite, calls))
    assert "plugins:fragile" in log(tmp_path, 0, "round")[0].data["neighbours"]["1"]["reason"]


def test_a_test_that_cannot_work_is_named(tmp_path, monkeypatch):
    for name, message in (("nowhere:test", "for defence.tests"), ("plugins:os", "be a function")):
        with pytest.raises(InputError, match=message):
            load(tiny(defence={"name": "ward", "tests": [name]}))
    monkeypatch.setattr(plugins, "two", lambda own, suspect: 0, raising=False)
    with pytest.raises(InputError, match=r"called as test\(own, suspect, batches\)"):
        peerward.run(tiny(defence={"name": "ward", "tests": ["plugins:two"]}), tmp_path)


def test_convergence_lowers_the_score_of_a_short_update_and_not_of_one_that_stays_long(own_task):
    data = digit_rows()
    task = own_task(lambda: peerward.classifier(small_network, data, data))
    workload, rng = load_workload(load({"task": task})), generator(0)
    model = workload.build_model()
    models = WorkingModels(model, workload.objective)
    start = models.read(model).vector
    own, other = 1e-4 * torch.randn(2, len(start), generator=rng)

    def score(earlier, length):
        """`earlier` and `length` are the node's last update and the suspect's, over its present."""
        detector, suspects = Weights(), {1: start + other, 2: start + 1e-4 * length}
        for state in (start + earlier * own, start + own):
            # The first audit has no suspect's update to add to its sums.
            sent = suspects if detector.state else dict.fromkeys(suspects, start)
            comparison = Comparison(models, workload.train, state, sent, generator(0), start)
            scores = detector.score(comparison)
        return scores[2].value

    assert score(earlier=10, length=1) < 0.8 * score(earlier=1, length=1)
    assert score(earlier=10, length=10) > 0.9 * score(earlier=1, length=10) > 0
