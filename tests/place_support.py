"""A small task on which the place test runs, and its verdict on made-up scores."""

import torch
from sklearn.datasets import load_digits
from torch import nn

import peerward
from peerward.defences.ward import by_class

SHAPE = torch.Size([32, 8, 8])


def larger_digits(pooled=False):
    """The network has three linear layers, so the two tests read different ones."""
    rows, labels = map(torch.tensor, load_digits(return_X_y=True))
    pictures = nn.functional.interpolate(rows.view(-1, 1, 8, 8).float() / 16, scale_factor=2)
    side = 1 if pooled else 8
    return peerward.classifier(
        lambda: nn.Sequential(
            *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.AdaptiveMaxPool2d(side), nn.Flatten()),
            *(nn.Linear(16 * side**2, 64), nn.ReLU(), nn.Linear(64, 32), nn.ReLU()),
            nn.Linear(32, 10),
        ),
        (pictures[300:], labels[300:]),
        (pictures[:300], labels[:300]),
    )


def judged(scores, known=()):
    lacked = torch.zeros(len(scores.values), dtype=torch.bool)
    return by_class.charges({1: scores}, lacked, known, 0.02)[1]
