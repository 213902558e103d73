"""Tasks, rules and attacks that tests name as `plugins:name`."""

import os
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import peerward


def points(samples, features=8, seed=0):
    rng = torch.Generator().manual_seed(seed)
    labels = torch.arange(samples) % 3
    return torch.randn(samples, features, generator=rng) + 3 * torch.eye(3, features)[
        labels
    ], labels


class Net(nn.Sequential):
    """With dropout and batch normalisation, so that runs repeat only if those do."""

    def __init__(self, width, classes, pause):
        super().__init__(
            nn.Linear(8, width),
            nn.BatchNorm1d(width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(width, classes),
        )
        self.pause = pause

    def forward(self, x):
        if self.training:
            time.sleep(self.pause)
        return super().forward(x)


def blobs(width=16, classes=3, samples=512, pause=0.0, seed=0):
    # A site's own data, without its settings differing from the other sites'.
    seed = int(os.environ.get("BLOBS_SEED", seed))
    return peerward.classifier(
        lambda: Net(width, classes, pause), points(samples, seed=seed), points(150, seed=99)
    )


def loader_blobs():
    train = DataLoader(TensorDataset(*points(200)), batch_size=16, shuffle=True, num_workers=2)
    return peerward.classifier(lambda: Net(16, 3, 0), train, TensorDataset(*points(60, seed=9)))


class Corrupt(peerward.Attack):
    class Options(peerward.Attack.Options):
        how: str = "nan"

    def craft(self, move):
        state = move.trained.clone()
        if self.options.how == "shape":
            return state[:-1]
        if self.options.how == "variance":
            floats = self.context.models.schema.floats
            state[next(entry.span for entry in floats if "running_var" in entry.name)] = -1
        else:
            state[-1] = float(self.options.how)  # The last class's bias.
        return state


class Spy(peerward.Rule):
    """Keeps its own state, and notes whose states it was given."""

    def mix(self, view):
        return peerward.Decision(view.own, notes=[("spied", {"senders": sorted(view.inbox)})])


def broken_once(states, marker):
    if not Path(marker).exists():
        Path(marker).touch()
        raise ZeroDivisionError("a bug in a user's rule")
    return states.mean(0)
