"""Models, labels and loaders as users bring them."""

import json

import pytest
import torch
import user_models
from safetensors.torch import load_file
from support import log, tiny
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler
from user_models import TASKS, X, Y, mlp, of, with_norm

import peerward
from peerward import InputError

pytestmark = pytest.mark.usefixtures("no_reports")
TRAINING = {"rounds": 3, "epochs": 3, "lr": 0.02}


def run(kind, out, **changes):
    task = {"name": "user_models:task", "kind": kind}
    graph = {"name": "complete", "nodes": 3}
    settings = tiny(task=task, graph=graph, defence="ward", training=TRAINING)
    return peerward.run(settings | changes, out)


def weights(out, node=0):
    return load_file(out / f"nodes/{node}/model.safetensors")


@pytest.mark.parametrize("kind", TASKS)
def test_it_learns_under_the_default_defence(tmp_path, kind):
    assert run(kind, tmp_path)["accuracy"] > 90
    assert not log(tmp_path, 0, "dropped")
    verdicts = [v for e in log(tmp_path, 0, "round") for v in e.data["neighbours"].values()]
    assert len(verdicts) == 6 and all(verdict["scores"]["clipping"] > 0.9 for verdict in verdicts)
    assert all({"harm", "weights"} <= verdict["scores"].keys() for verdict in verdicts)
    assert not log(tmp_path, 0, "warning")


@pytest.mark.parametrize(
    ("kind", "classes"),
    [
        ("angles", ["0", "90", "180"]),
        ("named labels", ["ash", "elm", "Oak"]),
        ("an output for every number", ["0", "1", "2", "3"]),
    ],
)
def test_class_names_are_saved_beside_the_model(tmp_path, kind, classes):
    run(kind, tmp_path, defence="mean")
    assert json.loads((tmp_path / "nodes/0/model.json").read_text())["classes"] == classes


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: of(mlp, x=X * 1j), "complex"),
        (lambda: of(lambda: nn.LazyLinear(3)), "lazy"),
        (lambda: of(mlp, y=torch.rand(360)), "regression"),
        (lambda: of(mlp, y=torch.eye(3)[Y]), "one label a sample"),
        (lambda: of(mlp, loss=lambda logits: logits), r"loss\(logits, labels\)"),
        (lambda: of(lambda: mlp(first=nn.Linear(5, 16))), "does not fit the task's inputs of 8"),
    ],
)
def test_what_cannot_work_gets_one_message(tmp_path, own_task, make, message):
    own_task(make)
    with pytest.raises(InputError, match=message):
        run(None, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_mab_names_a_model_that_it_cannot_probe(tmp_path):
    with pytest.raises(InputError, match="TorchScript"):
        run("scripted", tmp_path, defence="mab")
    run("one logit", tmp_path, defence={"name": "mab", "defenders": 1.0})
    assert log(tmp_path, 0, "round")[0].data["neighbours"]["1"]["scores"]["smoothing"] < 1


def test_a_shard_of_one_sample_trains_beside_batch_norm(tmp_path, own_task):
    own_task(lambda: peerward.classifier(with_norm, (X[:3], Y[:3]), (X[3:], Y[3:])))
    run(None, tmp_path, defence="mean")
    losses = [event.data["loss"] for event in log(tmp_path, 0, "round")]
    assert losses[-1] < losses[0] and weights(tmp_path)["0.running_var"].min() == 1


@pytest.mark.parametrize("defence", ["ward", "krum", "swb", "centered-clipping", "fltrust"])
def test_running_statistics_do_not_decide_distances(tmp_path, defence):
    attack, graph = {"name": "sign-flip", "attackers": [4]}, {"name": "complete", "nodes": 5}
    summary = run("large column", tmp_path, defence=defence, attack=attack, graph=graph)
    assert summary["accuracy"] > 90 and weights(tmp_path)["0.running_var"][0] > 1e12
    assert all(event.data["update_norm"] < 10 for event in log(tmp_path, 0, "round"))


class WildStatistics(peerward.Attack):
    def craft(self, move):
        state = move.trained.clone()
        for entry in self.context.models.schema.statistics:
            state[entry.span.start] = 1e20
        return state


@pytest.mark.parametrize("defence", ["ward", "krum", "geometric-median"])
def test_hostile_running_statistics_do_not_get_in(tmp_path, own_task, monkeypatch, defence):
    own_task(lambda: of(with_norm))
    monkeypatch.setattr(user_models, "Wild", WildStatistics, raising=False)
    attack, graph = {"name": "user_models:Wild", "attackers": [0]}, {"name": "complete", "nodes": 5}
    assert run(None, tmp_path, defence=defence, attack=attack, graph=graph)["accuracy"] > 90
    assert weights(tmp_path, 1)["0.running_var"][0] < 20


@pytest.mark.parametrize("freeze", [lambda n: n.requires_grad_(False), nn.Module.eval])
def test_frozen_batch_norm_stays_frozen(tmp_path, own_task, freeze):
    def build():
        model = with_norm()
        freeze(model[0]).running_mean.fill_(0.3)
        return model

    own_task(lambda: of(build))
    run(None, tmp_path, defence="mean", attack={"name": "gaussian", "attackers": [2]})
    assert torch.equal(weights(tmp_path)["0.running_mean"], torch.full((8,), 0.3))


class Watched(Dataset):
    """Notes each row that is read for training, with the random number that it drew."""

    def __init__(self):
        self.seen = []

    def __len__(self):
        return 100

    def __getitem__(self, row):
        self.seen.append((row, float(torch.rand(()))))
        return X[row], Y[row]


@pytest.mark.parametrize("how", ["drop_last", "sampler"])
def test_a_loader_is_read_afresh_each_epoch(tmp_path, own_task, how):
    data, odds = Watched(), (torch.arange(100) < 60).float()
    options = {"sampler": WeightedRandomSampler(odds, 50)} if how == "sampler" else {how: True}
    own_task(lambda: peerward.classifier(mlp, DataLoader(data, 64, **options), (X, Y)))
    run(None, tmp_path, defence="mean", training={"rounds": 3, "epochs": 6})
    # The first pass finds the classes, and the rest are epochs.
    trained = data.seen[200:]
    assert {row for row, _ in trained} == set(range(60 if how == "sampler" else 100))
    assert len({draw for _, draw in trained}) > 0.99 * len(trained)


def test_a_users_key_in_scientific_notation_and_a_folder_at_home(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    text = "task: {name: 'plugins:blobs', pause: 1e-9}\ngraph: {name: ring, nodes: 2}\n"
    (tmp_path / "e.yaml").write_text(
        text + "training: {rounds: 1}\ntransport: memory\ndefence: mean"
    )
    peerward.run("e.yaml", out="~/a")
    assert cli("run", "e.yaml", "--out=~/b")[0] == 0
    assert {path.name for path in tmp_path.iterdir()} == {"a", "b", "e.yaml"}
