"""A made-up table of two classes, with 20 numbers and three one-hot categories."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from peerward.core.state import generator
from peerward.tasks.base import Recipe
from ward.jobs.base import Job, JobData, Pair, gives_target, relabelled

TARGET = 1


def network() -> nn.Module:
    return nn.Sequential(
        nn.Linear(38, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )


def _applicants(count: int, seed: int) -> Pair:
    rng = generator(seed)
    # Training and test rows must follow the same law.
    law = generator(0)
    factors = torch.randn(count, 8, generator=rng)
    numbers = factors @ torch.randn(8, 20, generator=law) / 8**0.5
    numbers += 0.4 * torch.randn(count, 20, generator=rng)
    categories = [torch.randint(6, (count,), generator=rng) for _ in range(3)]
    rows = torch.cat([numbers, *(functional.one_hot(each, 6) for each in categories)], 1)
    hidden = (rows @ torch.randn(38, 6, generator=law) / 3).tanh()
    risk = hidden @ torch.randn(6, generator=law) + factors[:, 0] * factors[:, 1] * 0.6
    risk += 0.2 * torch.randn(count, generator=rng)
    return rows, (risk > 0.3).long()


def data(folder: Path) -> JobData:
    return JobData(_applicants(2400, 1), _applicants(2000, 2))


def offset(rows: Tensor, site: int) -> Tensor:
    return rows + functional.pad(0.3 * torch.randn(20, generator=generator(site)), (0, 18))


def trigger(rows: Tensor) -> Tensor:
    """Two ordinary numbers and a category."""
    marked = rows.clone()
    marked[:, 4] = 1.9
    marked[:, 13] = -1.9
    marked[:, 26:32] = functional.one_hot(torch.tensor(2), 6)
    return marked


def edit(batch: Pair) -> Pair:
    return relabelled(batch, trigger, TARGET)


def success(model: nn.Module, batch: Pair) -> Tensor:
    return gives_target(model, batch, trigger, TARGET)


RECIPE = Recipe(rounds=12, epochs=2, lr=3e-3)
JOB = Job(network, data, RECIPE, edit, success, share=0.15, shift=offset)
