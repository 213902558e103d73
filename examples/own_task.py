"""A task of your own: scikit-learn's breast cancer measurements, and a small network."""

from sklearn.datasets import load_breast_cancer
from torch import nn

import peerward


def tumours(width: int = 32) -> object:
    """Further keys under `task`, such as `width`, arrive as arguments."""
    inputs, labels = load_breast_cancer(return_X_y=True)
    inputs = (inputs - inputs[:450].mean(0)) / inputs[:450].std(0)
    return peerward.classifier(
        model=lambda: nn.Sequential(nn.Linear(30, width), nn.ReLU(), nn.Linear(width, 2)),
        train=(inputs[:450], labels[:450]),
        test=(inputs[450:], labels[450:]),
    )
