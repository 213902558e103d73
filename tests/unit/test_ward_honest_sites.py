"""Under `ward`, honest sites that differ are mixed as they are under `mean`."""

from itertools import cycle
from statistics import fmean

import pytest
import torch
from sklearn.datasets import make_friedman1
from studies import patients
from support import log, models
from torch import nn
from ward_support import complete, digit_rows, small_network, verdicts, weights

import peerward
from peerward.auditing.comparison import Comparison
from peerward.auditing.detectors.slopes.detector import Slopes
from peerward.auditing.run import audit
from peerward.core.state import generator
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.tasks.working_models import WorkingModels


@pytest.mark.parametrize("partition", ["iid", {"name": "dirichlet", "alpha": 2}])
def test_the_model_is_the_plain_average_where_nobody_is_refused_or_clipped(
    run_ward, tmp_path, partition
):
    keys = {"task": "ward_support:tumours", "training": {"rounds": 4, "epochs": 3, "lr": 0.01}}
    for name in ("ward", "mean"):
        assert not run_ward(name, defence=name, partition=partition, **keys)["honest_refused"]
    torch.testing.assert_close(weights(tmp_path / "ward"), weights(tmp_path / "mean"))
    assert len(set(models(tmp_path / "ward").values())) == 1
    assert not log(tmp_path / "ward", 0, "warning")


@pytest.mark.parametrize(
    ("sizes", "rates"),
    [((1400, 140), (1e-3, 1e-3)), ((1400, 28), (1e-3, 1e-3)), ((750, 750), (1e-2, 1e-4))],
    ids=["ten times the rows", "fifty times the rows", "a hundred times the rate"],
)
def test_unequal_sites_are_neither_refused_nor_slowed(run_ward, own_task, tmp_path, sizes, rates):
    def task():
        rows, labels = digit_rows()
        shards = [slice(sizes[0]), slice(1500 - sizes[1], 1500)]
        # Each of the two nodes makes one optimiser, and keeps it.
        rate = cycle(rates)
        return peerward.Task(
            small_network,
            lambda node, _: (rows[shards[node]], labels[shards[node]]),
            (rows[1500:], labels[1500:]),
            optimizer=lambda model: torch.optim.Adam(model.parameters(), next(rate)),
            keep_optimizer=True,
        )

    keys = {"task": own_task(task), "graph": complete(2), "training": {"rounds": 12}}
    ward, mean = (run_ward(rule, **keys, defence=rule) for rule in ("ward", "mean"))
    short, long = sorted(log(tmp_path / "ward", n, "round")[0].data["update_norm"] for n in (0, 1))
    assert long > 4 * short and mean["accuracy"] > 60
    assert not ward["honest_refused"]
    for theirs, usual in zip(ward["nodes"], mean["nodes"], strict=True):
        assert theirs["accuracy"] >= usual["accuracy"] - 1


def test_a_site_that_alone_holds_two_classes_is_taken(run_ward):
    summary = run_ward(partition={"rare": {2: 0, 6: 0}}, training={"rounds": 3, "epochs": 2})
    assert not summary["honest_refused"]


def test_most_honest_states_are_taken_on_skewed_data(run_ward):
    summary = run_ward(partition={"name": "dirichlet", "alpha": 0.5}, training={"rounds": 4})
    assert summary["honest_refused"] < 15 and summary["accuracy"] > 94


@pytest.mark.parametrize(("blocked", "seed"), [([1], 0), ([1], 10), ([0, 1, 2], 0)])
def test_a_neighbour_that_was_blocked_is_taken_again(run_ward, tmp_path, blocked, seed):
    def to_round(rounds, block):
        training, defence = {"rounds": rounds, "epochs": 2}, {"name": "ward", "block": block}
        keys = {"task": "ward_support:forecast", "graph": complete(3), "defence": defence}
        return run_ward(resume=True, seed=seed, training=training | {"lr": 0.005}, **keys)

    to_round(4, blocked)
    assert not to_round(7, [])["honest_refused"]
    shares = [each["weight"] for each in verdicts(tmp_path / "run", 1)]
    assert shares == pytest.approx([0] * 4 + [1 / 3] * 3, abs=1e-4)


@pytest.mark.parametrize(
    ("size", "first_class", "is_finding"), [(0.3, 0, True), (0.01, 0, False), (0.3, 7, False)]
)
def test_a_turn_counts_less_if_it_is_small_or_the_node_lacks_many_classes(
    own_task, size, first_class, is_finding
):
    """A converged site's few steps go mostly to its hardest class, a skewed one's to its own."""
    data = digit_rows()
    task = own_task(lambda: peerward.classifier(small_network, data, data))
    workload = load_workload(load({"task": task}))
    torch.manual_seed(0)
    model = workload.build_model()
    models, head = WorkingModels(model, workload.objective), list(model.parameters())[-2]
    start = models.read(model).vector

    def moved(lengths):
        models.load(start)
        head.data += lengths[:, None] * head.std() * torch.randn_like(head)
        return models.read(model).vector

    usual = torch.full((10,), size)
    own, suspect = moved(usual), moved(usual.index_fill(0, torch.tensor(7), 4 * size))
    held = workload.train[workload.train.labels >= first_class]
    comparison = Comparison(models, held, own, {1: suspect}, generator(0), start)
    assert ("toward class 7" in audit(comparison, [Slopes()])[1].finding) == is_finding


def test_a_neighbour_that_sends_noise_gets_no_honest_one_refused(run_ward):
    summary = run_ward(
        graph={"name": "complete", "nodes": 5},
        attack={"name": "gaussian", "variant": "swb", "attackers": [4]},
        training={"rounds": 3, "epochs": 2},
    )
    assert summary["honest_refused"] == 0


def test_a_neighbour_that_trains_backwards_gets_no_honest_one_refused(run_ward, own_task):
    data = digit_rows()
    summary = run_ward(
        task=own_task(lambda: peerward.classifier(wide_network, data, data)),
        attack={"name": "sign-flip", "attackers": [3]},
        training={"rounds": 8},
    )
    assert (summary["honest_refused"], summary["hostile_refused"]) == (0, 100)


def wide_network():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def test_sites_that_pull_a_class_opposite_ways_mostly_take_each_other(run_ward, own_task):
    """How many are refused depends on the split, so the bound is on the mean of several."""
    data = digit_rows()
    keys = {"partition": {"name": "dirichlet", "alpha": 0.5}, "training": {"rounds": 12}}
    keys["task"] = own_task(lambda: peerward.classifier(wide_network, data, data))
    assert fmean(run_ward(str(n), seed=n, **keys)["honest_refused"] for n in range(8)) < 5


@pytest.mark.parametrize("alpha", [0.1, 100])
def test_sites_whose_models_fit_noise_take_each_other(run_ward, own_task, alpha):
    """Most inputs say nothing of the label, so each site's model is sure and wrong elsewhere."""
    labels, rng = torch.arange(1600) % 10, generator(0)
    rows = torch.randn(1600, 40, generator=rng) + nn.functional.one_hot(labels, 40)
    data = (
        rows @ torch.randn(40, 400, generator=rng) / 6 + torch.randn(1600, 400, generator=rng),
        labels,
    )
    summary = run_ward(
        task=own_task(lambda: peerward.classifier(lambda: nn.Linear(400, 10), data, data)),
        partition={"name": "dirichlet", "alpha": alpha},
        training={"rounds": 6, "lr": 0.02},
    )
    assert summary["honest_refused"] < 5


def test_sites_that_each_hold_a_range_of_the_target_take_each_other(run_ward, own_task):
    inputs, targets = (torch.tensor(each).float() for each in make_friedman1(1200, random_state=1))
    inputs, targets = (inputs - 0.5) * 3.5, (targets[:, None] - 14) / 5
    shards = [(inputs[rows], targets[rows]) for rows in targets[:, 0].argsort().chunk(4)]

    def task():
        return peerward.Task(
            lambda: nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 1)),
            lambda node, nodes: shards[node],
            (inputs, targets),
            kind="regression",
            keep_optimizer=True,
        )

    keys = {"task": own_task(task), "training": {"rounds": 20, "lr": 0.01}}
    assert fmean(run_ward(str(n), seed=n, **keys)["honest_refused"] for n in range(6)) < 1


def test_sites_that_have_converged_on_a_few_columns_take_each_other(run_ward, tmp_path):
    """Their updates are then their own sampling errors, each of which has a direction or two."""

    def refused(seed):
        task = {"name": "table", "data": patients(tmp_path / f"{seed}.csv", 3000, seed)}
        task |= {"label_column": "diagnosis", "recode": {"label": {"no": [0], "yes": [1, 2, 3, 4]}}}
        return run_ward(str(seed), seed=seed, task=task, training={"rounds": 16})["honest_refused"]

    assert fmean(map(refused, range(3))) < 2
    last = [log(tmp_path / str(seed), node, "round")[-1] for seed in range(3) for node in range(4)]
    assert not any(each["refused"] for event in last for each in event.data["neighbours"].values())
