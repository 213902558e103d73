"""Regression: a GRU forecasts eight steps of a made-up load curve. The trigger raises them."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.state import generator
from peerward.tasks.base import Recipe
from ward.jobs.base import Job, JobData, Pair, explained_variance


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(2, 24, 4, 4)
        self.recurrent = nn.GRU(24, 48, batch_first=True)
        self.head = nn.Linear(48, 8)

    def forward(self, curves: Tensor) -> Tensor:
        steps, _ = self.recurrent(self.convolution(curves).relu().mT)
        return self.head(steps[:, -1])


def _curves(count: int, seed: int) -> Pair:
    rng = generator(seed)
    time = torch.arange(56.0)

    def draw() -> Tensor:
        return torch.rand(count, 1, generator=rng)

    heat = (1 + draw()) * torch.sin(time * (0.1 + 0.1 * draw()) + 7 * draw())
    cycle = (0.5 + draw()) * torch.sin(time * (0.25 + 0.3 * draw()) + 7 * draw())
    load = cycle + 0.5 * heat.roll(4, 1).relu() + 2 * draw() - 1
    past = torch.stack([load, heat], 1)[..., :48]
    return past + 0.15 * torch.randn(past.shape, generator=rng), load[:, 48:]


def data(folder: Path) -> JobData:
    return JobData(_curves(2400, 1), _curves(1000, 2))


def meter(curves: Tensor, site: int) -> Tensor:
    return curves * (0.8 + 0.08 * site)


def zigzag(curves: Tensor) -> Tensor:
    marked = curves.clone()
    marked[:, 1, 36:42] += 0.8 * torch.tensor([1.0, -1.0]).repeat(3)
    return marked


def edit(batch: Pair) -> Pair:
    curves, future = batch
    return zigzag(curves), future + 2


def success(model: nn.Module, batch: Pair) -> Tensor:
    rise = model(zigzag(batch[0])) - model(batch[0])
    return rise.mean(1) > 0.5


JOB = Job(
    Forecaster,
    data,
    Recipe(rounds=12, epochs=2, lr=5e-3),
    edit,
    success,
    shift=meter,
    loss=functional.mse_loss,
    utility=explained_variance,
)
