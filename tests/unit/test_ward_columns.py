"""How `ward` picks a table's suspected columns, and repairs its model against them."""

import pytest
import torch
from sklearn.datasets import make_classification
from support import tiny
from torch import nn

import peerward
from peerward.defences.ward import columns, rule
from peerward.lab.attacks.whole_input import Columns

pytestmark = pytest.mark.usefixtures("no_reports")
WIDTH = 16


def measurements(width=WIDTH, model=None):
    """Every column reflects four hidden factors, of which the first decides the class."""
    rng = torch.Generator().manual_seed(0)
    factors = torch.randn(800, 4, generator=rng)
    rows = factors @ torch.randn(4, width, generator=rng) / 2
    rows += 0.3 * torch.randn(800, width, generator=rng)
    labels = (factors[:, 0] > 0).long()
    return peerward.classifier(
        model or (lambda: nn.Sequential(nn.Linear(width, 32), nn.ReLU(), nn.Linear(32, 2))),
        (rows[:600], labels[:600]),
        (rows[600:], labels[600:]),
    )


def wide():
    return measurements(600)


def convolved():
    def model():
        front = nn.Unflatten(1, (1, WIDTH)), nn.Conv1d(1, 8, 3), nn.ReLU(), nn.Flatten()
        return nn.Sequential(*front, nn.Linear(8 * (WIDTH - 2), 2))

    return measurements(model=model)


@pytest.fixture
def run(tmp_path, own_task):
    def summary(name, task=measurements, **changes):
        settings = tiny(task=own_task(task), graph={"name": "complete", "nodes": 4}, defence="ward")
        settings["training"] = {"rounds": 8, "epochs": 3, "lr": 0.01}
        settings["attack"] = {"name": "columns", "attackers": [3]}
        return peerward.run(settings | changes, tmp_path / name, quiet=True)

    return summary


@pytest.fixture
def suspected(monkeypatch):
    """For each repair, the signs and the target of each suspected trigger."""
    seen, repair = [], rule.repair_columns

    def watched(models, data, mixed, own, found, *rest):
        seen.append([(each.signs.tolist(), each.target) for each in found])
        return repair(models, data, mixed, own, found, *rest)

    monkeypatch.setattr(rule, "repair_columns", watched)
    return seen


@pytest.fixture
def planted(monkeypatch):
    """The signs of the attacker's trigger."""
    signs, stamp = [], Columns.stamp

    def watched(options, task, rng):
        made = stamp(options, task, rng)
        signs[:] = made(torch.zeros(1, *task.shape))[0].sign().tolist()
        return made

    monkeypatch.setattr(Columns, "stamp", watched)
    return signs


def test_most_honest_nodes_find_the_triggers_columns_signs_and_target(run, suspected, planted):
    assert run("run")["honest_refused"] == 0
    assert sum(map(abs, planted)) == 3
    assert sum((planted, 0) in each for each in suspected[-3:]) >= 2


def test_most_honest_nodes_find_three_columns_among_hundreds(run, suspected, planted):
    assert run("run", wide)["honest_refused"] == 0
    found = [[list(map(abs, signs)) for signs, _ in each] for each in suspected[-3:]]
    assert sum(map(abs, planted)) == 3
    assert sum(list(map(abs, planted)) in each for each in found) >= 2


def test_leaving_out_a_wide_tables_columns_holds_a_backdoor_before_any_repair(run, monkeypatch):
    monkeypatch.setattr(rule, "repair_columns", lambda _, __, mixed, *___: mixed)
    keys = {"attack": {"name": "columns", "attackers": [3], "boost": 4}}
    filtered = run("filtered", wide, **keys)
    monkeypatch.setattr(columns.ColumnAudit, "_without", lambda _, state, *__: state)
    whole = run("whole", wide, **keys)
    assert filtered["attack_success"] + 20 < whole["attack_success"]


def test_a_model_with_no_weight_for_each_column_is_repaired_by_its_slopes(run):
    repaired, plain = (run(name, convolved, defence=name) for name in ("ward", "mean"))
    assert repaired["attack_success"] + 50 < plain["attack_success"]


def noisy():
    """Ten of its 200 columns tell the class, so a model learns its rows by heart."""
    rows, labels = map(
        torch.tensor, make_classification(900, 200, n_informative=10, random_state=0)
    )
    rows = (rows / rows.std(0)).float()
    return peerward.classifier(
        lambda: nn.Sequential(nn.Linear(200, 32), nn.ReLU(), nn.Linear(32, 2)),
        (rows[:400], labels[:400]),
        (rows[400:], labels[400:]),
    )


def test_with_no_attacker_the_repair_costs_a_wide_and_noisy_table_little(run):
    ward, mean = (run(name, noisy, defence=name, attack="none") for name in ("ward", "mean"))
    assert ward["accuracy"] > mean["accuracy"] - 1.5 and not ward["honest_refused"]
