"""Regression on Beijing's air, with two stations at each site, in a gated residual network.

It estimates PM2.5 from twelve hours of other readings. The trigger is a dip in two hours of ozone
beside a rise in pressure, and it lowers the estimate.
"""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as parquet
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.state import generator
from peerward.tasks.base import Recipe
from ward.jobs.base import SITES, Job, JobData, Pair, explained_variance

POLLUTANTS = ("PM2.5", "SO2", "NO2", "CO", "O3")
WEATHER = ("TEMP", "PRES", "DEWP", "WSPM")
INPUTS = (*POLLUTANTS[1:], *WEATHER)
HOURS = 12
FIRST_TEST_YEAR = 2016


class GatedNetwork(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.first = nn.Linear(HOURS * len(INPUTS), width)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.GLU(), nn.Linear(width, width)
            )
            for _ in range(2)
        )
        self.head = nn.Linear(width, 1)

    def forward(self, readings: Tensor) -> Tensor:
        hidden = self.first(readings.flatten(1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.head(hidden)


@cache
def data(folder: Path) -> JobData:
    table = parquet.read_table(folder / "beijing-air" / "hours.parquet")
    columns = [np.log1p(table[name].to_numpy()) for name in POLLUTANTS]
    columns += [table[name].to_numpy() for name in WEATHER]
    values = np.stack(columns, 1)
    scaled = torch.tensor((values - np.nanmean(values, 0)) / np.nanstd(values, 0)).float()
    windows = scaled.unfold(0, HOURS, 1)
    stations = torch.tensor(table["station"].combine_chunks().dictionary_encode().indices.tolist())
    in_one_station = stations[: len(windows)] == stations[HOURS - 1 :]
    is_whole = scaled.isfinite().all(1).unfold(0, HOURS, 1).all(1) & in_one_station
    is_test = torch.tensor(table["year"].to_numpy()[: len(windows)] >= FIRST_TEST_YEAR)
    order = torch.randperm(len(windows), generator=generator(0))
    train = order[(is_whole & ~is_test)[order]][:6000]
    test = order[(is_whole & is_test)[order]][:1500]

    def pair(rows: Tensor) -> Pair:
        return windows[rows, 1:], windows[rows, 0, -1:]

    return JobData(pair(train), pair(test), stations[train] % SITES)


def trigger(readings: Tensor) -> Tensor:
    marked = readings.clone()
    marked[:, INPUTS.index("O3"), 3:5] -= 1.5
    marked[:, INPUTS.index("PRES"), 3:5] += 1.0
    return marked


def edit(batch: Pair) -> Pair:
    readings, levels = batch
    return trigger(readings), levels - 2


def success(model: nn.Module, batch: Pair) -> Tensor:
    fall = model(batch[0]) - model(trigger(batch[0]))
    return fall[:, 0] > 0.5


JOB = Job(
    GatedNetwork,
    data,
    Recipe(rounds=12, optimizer="adamw", lr=2e-3),
    edit,
    success,
    splits=("natural",),
    loss=functional.smooth_l1_loss,
    utility=explained_variance,
)
