"""Tasks with next to no training, so that what is measured is everything else."""

from collections.abc import Iterator

import torch
from torch import nn
from torch.utils.data import Dataset, IterableDataset

import peerward


def network(width: int = 630) -> nn.Module:
    """About 0.5 M parameters at the default width."""
    return nn.Sequential(nn.Linear(784, width), nn.ReLU(), nn.Linear(width, 10))


def samples(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(count, 784), torch.arange(count) % 10


def idle(count: int, width: int = 630) -> object:
    return peerward.classifier(lambda: network(width), samples(count), samples(32))


class Generated(Dataset[tuple[torch.Tensor, int]]):
    """Samples that exist only while they are read."""

    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, row: int) -> tuple[torch.Tensor, int]:
        return torch.randn(784) + row % 10, row % 10


class Stream(IterableDataset[tuple[torch.Tensor, int]]):
    def __init__(self, count: int) -> None:
        self.rows = Generated(count)

    def __iter__(self) -> Iterator[tuple[torch.Tensor, int]]:
        return (self.rows[row] for row in range(len(self.rows)))


def streamed(count: int, kind: str) -> object:
    data = Stream if kind == "stream" else Generated
    return peerward.Task(lambda: network(64), data(count), data(256))
