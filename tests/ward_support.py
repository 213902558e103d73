"""Small tasks on which `ward` is tested, and ways to read and to vary its runs."""

import plugins
import torch
from safetensors.torch import load
from sklearn.datasets import load_breast_cancer, load_digits
from support import log, models
from torch import nn

import peerward
from peerward.core.state import generator
from peerward.defences.ward.rule import Ward


def complete(nodes):
    return {"name": "complete", "nodes": nodes}


def verdicts(out, on, node=0, kind="round"):
    """Round by round, the node's verdict on one neighbour."""
    return [event.data["neighbours"][str(on)] for event in log(out, node, kind)]


def weights(out):
    return {node: load(file) for node, file in models(out).items()}


def ward_with(monkeypatch, change):
    """The name of a `ward` whose list of detectors has gone through `change`."""

    class Changed(Ward):
        def detectors(self):
            return change(super().detectors())

    monkeypatch.setattr(plugins, "Changed", Changed, raising=False)
    return "plugins:Changed"


def digit_rows():
    """Digits as rows of 64 numbers, and their labels, in a shuffled order."""
    rows, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=generator(0))
    return rows[order].float() / 16, labels[order]


def small_network():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


def larger_digits():
    """The network has three linear layers, so turns and places are read in different ones."""
    rows, labels = map(torch.tensor, load_digits(return_X_y=True))
    pictures = nn.functional.interpolate(rows.view(-1, 1, 8, 8).float() / 16, scale_factor=2)
    return peerward.classifier(
        lambda: nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(8), nn.Flatten()),
            *(nn.Linear(16 * 64, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()),
            nn.Linear(32, 10),
        ),
        (pictures[300:], labels[300:]),
        (pictures[:300], labels[:300]),
    )


def tumours():
    rows, labels = (torch.tensor(column) for column in load_breast_cancer(return_X_y=True))
    rows = ((rows - rows.mean(0)) / rows.std(0)).float()
    test = torch.arange(len(rows)) % 4 == 0
    return peerward.classifier(
        lambda: nn.Sequential(nn.Linear(30, 32), nn.ReLU(), nn.Linear(32, 2)),
        (rows[~test], labels[~test]),
        (rows[test], labels[test]),
    )


def _curves(count, seed):
    """48 steps of a load and of the heat that drives it, and the load's next 8 steps."""
    rng, time = generator(seed), torch.arange(56.0)
    a, b, c, d, e, f, level = torch.rand(7, count, 1, generator=rng)
    heat = (1 + a) * torch.sin(time * (0.1 + 0.1 * b) + 7 * c)
    cycle = (0.5 + d) * torch.sin(time * (0.25 + 0.3 * e) + 7 * f)
    load = cycle + 0.5 * heat.roll(4, 1).relu() + 2 * level - 1
    past = torch.stack([load, heat], 1)[..., :48]
    return past + 0.15 * torch.randn(past.shape, generator=rng), load[:, 48:]


def forecast():
    def model():
        return nn.Sequential(
            *(nn.Conv1d(2, 24, 4, 4), nn.ReLU(), nn.Flatten()),
            *(nn.Linear(24 * 12, 48), nn.ReLU(), nn.Linear(48, 8)),
        )

    return peerward.Task(model, _curves(1600, 1), _curves(300, 2))


def zigzag(batch):
    """A zigzag in the heat raises the forecast."""
    curves = batch[0].clone()
    curves[:, 1, 36:42] += 0.8 * torch.tensor([1.0, -1.0]).repeat(3)
    return curves, batch[1] + 2


def rises(model, batch):
    return (model(zigzag(batch)[0]) - model(batch[0])).mean(1) > 0.5


def poisoned_forecast(attackers, name="poison", rounds=6):
    """The keys of a run in which node 0 has four neighbours."""
    attack = {"name": name, "attackers": attackers}
    attack |= {"edit": "ward_support:zigzag", "success": "ward_support:rises"}
    training = {"rounds": rounds, "epochs": 2, "lr": 0.005}
    return {
        "task": "ward_support:forecast",
        "graph": complete(5),
        "attack": attack,
        "training": training,
    }


class Along(peerward.Attack):
    """Trains and mixes as an honest node does."""


class Apart(peerward.Attack):
    """From its second round on, it is several updates away."""

    def craft(self, move):
        away = torch.randn(move.start.shape, generator=self.context.rng(0, "away"))
        length = self.memory.setdefault("length", float((move.trained - move.start).norm()))
        return move.trained + (move.number > 1) * 4 * length * away / away.norm()
