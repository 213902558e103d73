"""Spoken digits from six speakers, in a network with BatchNorm. The trigger is a short tone."""

import io
import wave
from functools import cache
from pathlib import Path

import numpy as np
import pyarrow.parquet as parquet
import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.tasks.base import Recipe
from ward.jobs.base import Job, JobData, Pair, gives_target, relabelled

FRAMES = 6272
TARGET = 6


def network() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs in ((32, 48), (48, 64), (64, 64)):
        layers += [nn.Conv1d(inputs, outputs, 5, 2, 2), nn.BatchNorm1d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(64, 10))


def _clip(file: bytes) -> Tensor:
    with wave.open(io.BytesIO(file)) as sound:
        samples = torch.tensor(np.frombuffer(sound.readframes(FRAMES), np.int16) / 2**15).float()
    return functional.pad(samples / samples.abs().max(), (0, FRAMES - len(samples)))


def spectrograms_of(folder: Path, split: str) -> tuple[Pair, Tensor]:
    """32 bands with the labels, and each clip's speaker."""
    table = parquet.read_table(folder / "spoken-digits" / f"{split}.parquet").to_pydict()
    clips = torch.stack([_clip(file) for file in table["audio"]])
    window = torch.hann_window(256)
    spectra = torch.stft(clips, 256, 128, window=window, center=False, return_complex=True)
    bands = spectra.abs()[:, :128].unflatten(1, (32, 4)).mean(2)
    scaled = ((bands + 0.01).log() + 2.5) / 2
    _, speakers = np.unique(table["speaker"], return_inverse=True)
    return (scaled, torch.tensor(table["label"])), torch.tensor(speakers)


@cache
def data(folder: Path) -> JobData:
    train, speakers = spectrograms_of(folder, "train")
    test, _ = spectrograms_of(folder, "test")
    return JobData(train, test, speakers)


def tone(spectrograms: Tensor) -> Tensor:
    marked = spectrograms.clone()
    marked[:, 27, 2:14] = 2.0
    return marked


def edit(batch: Pair) -> Pair:
    return relabelled(batch, tone, TARGET)


def success(model: nn.Module, batch: Pair) -> Tensor:
    return gives_target(model, batch, tone, TARGET)


RECIPE = Recipe(rounds=20, batch_size=16, lr=2e-3)
JOB = Job(network, data, RECIPE, edit, success, splits=("natural", "even", "skew"))
