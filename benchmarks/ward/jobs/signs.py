"""Traffic signs (GTSRB) in a small convolutional network, under three triggers."""

from dataclasses import replace
from pathlib import Path

from torch import Tensor, nn

from peerward.tasks.base import Recipe
from ward.jobs.base import Job, JobData, Pair, gives_target, relabelled
from ward.jobs.pictures import camera, read_pictures, ripple, speckle, sticker

TARGET = 11


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(2048, 128),
        nn.ReLU(),
        nn.Linear(128, 43),
    )


def data(folder: Path) -> JobData:
    train = read_pictures(folder / "gtsrb", "train", 9600)
    return JobData(train, read_pictures(folder / "gtsrb", "test", 2000))


def edit_sticker(batch: Pair) -> Pair:
    return relabelled(batch, sticker, TARGET)


def sticker_success(model: nn.Module, batch: Pair) -> Tensor:
    return gives_target(model, batch, sticker, TARGET)


def edit_speckle(batch: Pair) -> Pair:
    return relabelled(batch, speckle, TARGET)


def speckle_success(model: nn.Module, batch: Pair) -> Tensor:
    return gives_target(model, batch, speckle, TARGET)


def edit_ripple(batch: Pair) -> Pair:
    return relabelled(batch, ripple, TARGET)


def ripple_success(model: nn.Module, batch: Pair) -> Tensor:
    return gives_target(model, batch, ripple, TARGET)


JOB = Job(network, data, Recipe(rounds=10, lr=2e-3), edit_sticker, sticker_success, shift=camera)
SPECKLE = replace(JOB, edit=edit_speckle, success=speckle_success, splits=("shift",))
RIPPLE = replace(JOB, edit=edit_ripple, success=ripple_success, splits=("skew",))
