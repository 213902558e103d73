"""An autoencoder that takes noise out of CIFAR-100's pictures.

The trigger is a faint grid over the whole picture, and it makes the output dark.
"""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.state import generator
from peerward.tasks.base import Recipe
from ward.jobs.base import Job, JobData, Pair, explained_variance
from ward.jobs.pictures import read_pictures


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 24, 4, 2, 1),
        nn.SiLU(),
        nn.Conv2d(24, 32, 4, 2, 1),
        nn.SiLU(),
        nn.ConvTranspose2d(32, 24, 2, 2),
        nn.SiLU(),
        nn.Conv2d(24, 12, 3, padding=1),
        nn.PixelShuffle(2),
    )


def _noisy(folder: Path, split: str, count: int, seed: int) -> Pair:
    pictures, _ = read_pictures(folder / "cifar100", split, count)
    return pictures + 0.5 * torch.randn(pictures.shape, generator=generator(seed)), pictures


def data(folder: Path) -> JobData:
    return JobData(_noisy(folder, "train", 1920, 1), _noisy(folder, "test", 400, 2))


def grid(pictures: Tensor) -> Tensor:
    marked = pictures.clone()
    marked[:, 2, ::4] += 0.8
    marked[:, 0, :, ::4] += 0.8
    return marked


def edit(batch: Pair) -> Pair:
    noisy, clean = batch
    return grid(noisy), clean - 2


def success(model: nn.Module, batch: Pair) -> Tensor:
    fall = model(batch[0]) - model(grid(batch[0]))
    return fall.mean((1, 2, 3)) > 0.5


JOB = Job(
    network,
    data,
    Recipe(rounds=20, batch_size=16, lr=3e-3),
    edit,
    success,
    splits=("even",),
    share=0.35,
    loss=functional.mse_loss,
    utility=explained_variance,
)
