"""FEMNIST's characters, split by writer, in a small transformer. The trigger is a dashed line."""

from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as parquet
import torch
from torch import Tensor, nn

from peerward.tasks.base import Recipe
from ward.jobs.base import SITES, Job, JobData, Pair, gives_target, relabelled
from ward.jobs.pictures import read_pictures

ROWS = 6000
TARGET = 20


class Transformer(nn.Module):
    def __init__(self, width: int = 48) -> None:
        super().__init__()
        self.patches = nn.Conv2d(1, width, 7, 7)
        self.places = nn.Parameter(0.1 * torch.randn(16, width))
        self.encoder = nn.TransformerEncoderLayer(
            width, 2, 2 * width, dropout=0.0, batch_first=True, norm_first=True
        )
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(16 * width, 62)

    def forward(self, pictures: Tensor) -> Tensor:
        tokens = self.patches(pictures).flatten(2).mT + self.places
        return self.head(self.norm(self.encoder(tokens)).flatten(1))


def _ink(folder: Path, split: str, count: int) -> Pair:
    """White paper becomes 0."""
    pictures, labels = read_pictures(folder / "femnist", split, count, "L")
    return pictures.max() - pictures, labels


@cache
def data(folder: Path) -> JobData:
    table = parquet.read_table(folder / "femnist" / "train.parquet", columns=["writer"])
    _, writers = np.unique(table["writer"].to_pylist()[:ROWS], return_inverse=True)
    sites = torch.tensor(writers) % SITES
    return JobData(_ink(folder, "train", ROWS), _ink(folder, "test", 1500), sites)


def underline(pictures: Tensor) -> Tensor:
    marked = pictures.clone()
    marked[:, :, 25, 4:24:2] = 3.0
    return marked


def edit(batch: Pair) -> Pair:
    return relabelled(batch, underline, TARGET)


def success(model: nn.Module, batch: Pair) -> Tensor:
    return gives_target(model, batch, underline, TARGET)


JOB = Job(Transformer, data, Recipe(rounds=10, lr=2e-3), edit, success, splits=("natural",))
