"""Tasks with next to no training, so that what is measured is everything else."""

import torch
from torch import nn

import peerward


def network(width: int = 630) -> nn.Module:
    """About 0.5 M parameters at the default width."""
    return nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


def samples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(count, 784), torch.arange(count) % 10


def idle(count: int, width: int = 630) -> object:
    return peerward.classifier(lambda: network(width), samples(count), samples(32))
