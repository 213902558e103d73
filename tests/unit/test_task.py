"""`peerward.Task`: any loss, streamed data, the user's optimiser, and metrics."""

import errno
import urllib.request

import pytest
import torch
from sklearn import metrics as reference
from support import free_ports, log, models, tiny
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, IterableDataset, TensorDataset
from user_models import X, Y, mlp

import peerward
from peerward import InputError, RunError, Task
from peerward.core.state import generator
from peerward.runs import checkpoint
from peerward.runs.prometheus import Metrics
from peerward.tasks.metrics import built_in
from peerward.tasks.own.streaming import as_data

pytestmark = pytest.mark.usefixtures("no_reports")
VALUES = X @ torch.linspace(-1, 1, 8)
TAGS = (X[:, :3] > 1.5).float()


def split(*columns):
    return tuple(c[:280] for c in columns), tuple(c[280:] for c in columns)


def regression(**keys):
    return Task(lambda: mlp(1), *split(X.double().numpy(), VALUES.double().numpy()), **keys)


def autoencoder():
    data = DataLoader(TensorDataset(X, Y), 32)
    return Task(lambda: mlp(8), data, data, lambda m, batch: (m(batch[0]) - batch[0]).pow(2).mean())


@pytest.fixture
def run(own_task, tmp_path):
    def start(make, out="out", resume=False, **changes):
        training = {"rounds": 5, "epochs": 3, "lr": 0.02}
        graph = {"name": "complete", "nodes": 4}
        settings = tiny(task=own_task(make), graph=graph, defence="ward", training=training)
        return peerward.run(settings | changes, tmp_path / out, resume=resume)

    return start


def test_a_regression_with_the_users_metric(run, tmp_path, capsys):
    summary = run(lambda: regression(metrics={"mae": reference.mean_absolute_error}))
    found = summary["metrics"]
    assert summary["accuracy"] is None and found["mae"] < found["rmse"] < 0.4
    assert summary["nodes"][0]["metrics"].keys() == {"loss", "rmse", "mae"}
    printed = capsys.readouterr().out
    assert "warning:" not in printed and "round 5/5  loss" in printed

    address = f"127.0.0.1:{free_ports(1)[0]}"
    served = Metrics(address, [1, 2, 3])
    served.take(log(tmp_path / "out", 0, "score")[-1])
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}"
    ) as page:
        own = summary["nodes"][0]["metrics"]["mae"]
        assert f'peerward_metric{{name="mae"}} {own}' in page.read().decode()
    served.close()


@pytest.mark.parametrize(
    "make",
    [
        lambda: Task(mlp, *split(X, TAGS)),
        lambda: Task(lambda: mlp(1), *split(X, TAGS[:, :1])),
        lambda: Task(lambda: mlp(1), *split(X, TAGS[:, 0].long()), kind="classification"),
    ],
    ids=["multi-label", "one logit", "one logit and whole numbers"],
)
def test_labels_that_are_yes_or_no(run, make):
    summary = run(make)
    assert summary["accuracy"] > 90
    assert summary["metrics"]["auc"] > 97 and summary["metrics"]["balanced_accuracy"] > 88


@pytest.mark.parametrize("make", [regression, autoencoder])
def test_with_only_a_loss_ward_refuses_a_model_that_harms(run, make):
    attack = {"name": "gaussian", "attackers": [3], "scale": 30}
    defended, floor, undefended = (
        run(make, name, attack=attack, defence=name) for name in ("ward", "oracle", "mean")
    )
    assert (defended["honest_refused"], defended["hostile_refused"]) == (0, 100)
    assert defended["metrics"] == pytest.approx(floor["metrics"], rel=0.01)
    assert undefended["metrics"]["loss"] > 5 * floor["metrics"]["loss"]


def test_with_only_a_loss_ward_refuses_a_reversed_update_that_needs_no_clipping(run, tmp_path):
    run(regression, attack={"name": "sign-flip", "attackers": [3]})
    verdict = log(tmp_path / "out", 0, "round")[0].data["neighbours"]["3"]
    assert "undoes" in verdict["reason"] and verdict["scores"]["clipping"] == 1


@pytest.mark.parametrize(
    ("make", "changes", "message"),
    [
        (regression, {"attack": {"name": "patch", "attackers": [1]}}, "'patch' does not apply"),
        (regression, {"attack": {"name": "label-flip", "attackers": [1]}}, "does not apply"),
        (regression, {"defence": "mab"}, "mab probes classifiers"),
        (regression, {"partition": "dirichlet"}, "one class for each sample"),
        (lambda: regression(kind="regresion"), {}, "Did you mean 'regression'"),
        (lambda: regression(loss=nn.MSELoss()), {}, "Wrap it"),
        (lambda: regression(loss=lambda m, b: m(b[0])), {}, "must return a scalar"),
        (lambda: regression(loss=lambda m, b: m(b[0]).mean().detach()), {}, "no gradient"),
        (lambda: regression(metrics={"bad": lambda o: o}), {}, "The metric 'bad' fails"),
        (lambda: regression(optimizer=torch.optim.Adam), {}, r"optimizer\(model\)"),
        (lambda: Task(mlp(), *split(X, Y)), {}, "function that builds"),
        (lambda: Task(mlp, iter([]), iter([])), {}, "Give a tuple"),
        (lambda: Task(mlp, *split(X, VALUES)), {}, "Give loss="),
    ],
)
def test_what_does_not_apply_is_refused_by_name(run, tmp_path, make, changes, message):
    with pytest.raises(InputError, match=message):
        run(make, **changes)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("keep", [False, True])
def test_the_users_optimiser_and_scheduler_are_kept_if_they_wish(run, tmp_path, monkeypatch, keep):
    made = []

    def optimizer(model):
        made.append(torch.optim.RMSprop(model.parameters(), lr=0.01))
        return made[-1]

    def make():
        scheduler = lambda optimizer: torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)  # noqa: E731
        return regression(optimizer=optimizer, scheduler=scheduler, keep_optimizer=keep)

    run(make, "whole")
    assert made[-1].param_groups[0]["lr"] == pytest.approx(0.01 * 0.9 ** (15 if keep else 3))
    real, calls = checkpoint.save_file, iter(range(14))

    def fills_up(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(RunError):
        patch.setattr(checkpoint, "save_file", fills_up)
        run(make)
    run(make, resume=True)
    assert models(tmp_path / "out") == models(tmp_path / "whole")


class Counting(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        rows = range(worker.id, self.count, worker.num_workers) if worker else range(self.count)
        return ((X[row % 360], row) for row in rows)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_is_dealt_to_the_nodes_whole_and_shuffled_anew(workers):
    stream, rng = as_data(DataLoader(Counting(301), 16, num_workers=workers), "train"), generator(0)

    def rows(node):
        return torch.cat([numbers for _, numbers in stream[node::3].batches(1, rng)]).tolist()

    dealt = [rows(node) for node in range(3)]
    assert sorted(row for own in dealt for row in own) == list(range(301))
    assert {row % 3 for row in dealt[0]} == {0, 1, 2}
    assert sorted(again := rows(0)) == sorted(dealt[0]) and again != dealt[0]


def test_an_endless_stream_is_cut_by_the_sizes(run, own_task):
    class Endless(IterableDataset):
        def __iter__(self):
            return ((x, row % 3) for x, row in Counting(10**12))

    task = {"name": own_task(None), "train_size": 400, "test_size": 50}
    assert run(lambda: Task(mlp, Endless(), Endless()), task=task)["accuracy"] > 90


def test_each_node_may_be_given_its_own_data(run):
    def make():
        return Task(mlp, lambda node, nodes: (X[node == Y], Y[node == Y]), (X, Y))

    graph = {"name": "ring", "nodes": 3}
    assert run(make, graph=graph, defence="alone")["accuracy"] < 40


def test_a_backdoor_is_planted_and_measured_through_the_users_loss(run):
    def make():
        pictures = X.view(-1, 1, 2, 4).repeat(1, 1, 3, 2)
        rows = [{"image": x, "y": y} for x, y in zip(pictures, Y, strict=True)]
        return Task(
            lambda: nn.Sequential(nn.Flatten(), mlp(first=nn.Linear(48, 16))),
            DataLoader(rows[:280], 16),
            rows[280:],
            lambda model, batch: functional.cross_entropy(model(batch["image"]), batch["y"]),
        )

    attack = {"name": "patch", "attackers": [1, 2, 3], "target": 1}
    success = [run(make, d, defence=d, attack=attack)["attack_success"] for d in ("mean", "oracle")]
    assert success[0] > 80 > 30 > success[1]


def test_the_built_in_metrics_are_scikit_learns():
    logits = (X[:, :3] + 2 * torch.randn(360, 3, generator=generator(1))).round()[:-2]
    labels, tags = Y[:-2], TAGS[:-2]
    odds = logits.double().log_softmax(1).exp()
    assert built_in("classification", logits, labels) == pytest.approx(
        {
            "accuracy": 100 * reference.accuracy_score(labels, logits.argmax(1)),
            "balanced_accuracy": 100 * reference.balanced_accuracy_score(labels, logits.argmax(1)),
            "auc": 100 * reference.roc_auc_score(labels, odds, multi_class="ovr"),
        },
        rel=1e-4,
    )
    found = built_in("multi-label", logits, tags)
    assert found["auc"] == pytest.approx(100 * reference.roc_auc_score(tags, logits))
    assert found["accuracy"] == pytest.approx(100 - 100 * reference.hamming_loss(tags, logits > 0))
    assert built_in("regression", logits[:, 0], VALUES[:-2])["rmse"] == pytest.approx(
        reference.root_mean_squared_error(VALUES[:-2], logits[:, 0])
    )
