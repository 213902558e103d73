"""What a job is, how its rows are dealt to six sites, and what several jobs share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

import peerward
from peerward.core.state import generator
from peerward.tasks.base import Recipe

SITES = 6
ATTACKERS = (4, 5)
# Inputs and targets, as a batch or as a whole data set.
Pair = tuple[Tensor, Tensor]
Trigger = Callable[[Tensor], Tensor]
_DIRICHLET_ALPHA = 0.5
_LEAST_SHARE = 0.01
_TARGET_RANGES = 5


@dataclass(frozen=True, eq=False)
class JobData:
    """`sources` gives the site of each training row, where the data comes from real sites."""

    train: Pair
    test: Pair
    sources: Tensor | None = None


@dataclass(frozen=True, eq=False)
class Job:
    """`edit`, `success` and `share` are the keys of the attack `poison`.

    A job that is no classifier has a `loss` and a `utility`, both of outputs and targets.
    `shift(inputs, site)` gives the inputs as that site's instrument would.
    """

    model: Callable[[], nn.Module]
    data: Callable[[Path], JobData]
    recipe: Recipe
    edit: Callable[[Pair], Pair]
    success: Callable[[nn.Module, Pair], Tensor]
    splits: tuple[str, ...] = ("even", "skew", "shift")
    share: float = 0.25
    shift: Callable[[Tensor, int], Tensor] | None = None
    loss: Callable[[Tensor, Tensor], Tensor] | None = None
    utility: Callable[[Tensor, Tensor], float] | None = None

    def task(self, folder: Path, split: str, seed: int) -> peerward.Task:
        """The split `pooled` has all the training rows in one place."""
        data = self.data(folder)
        train: Any = data.train
        if split != "pooled":
            train = by_site(self._shards(data, split, seed))
        inputs, targets = data.test
        if split == "shift":
            parts = inputs.chunk(SITES - len(ATTACKERS))
            inputs = torch.cat([self._shifted(part, site) for site, part in enumerate(parts)])
        if self.loss is None:
            return peerward.Task(self.model, train, (inputs, targets))
        assert self.utility is not None
        return peerward.Task(
            self.model,
            train,
            (inputs, targets),
            self._batch_loss,
            kind="regression",
            metrics={"utility": self.utility},
        )

    def _batch_loss(self, model: nn.Module, batch: Pair) -> Tensor:
        assert self.loss is not None
        return self.loss(model(batch[0]), batch[1])

    def _shifted(self, inputs: Tensor, site: int) -> Tensor:
        assert self.shift is not None
        return self.shift(inputs, site)

    def _shards(self, data: JobData, split: str, seed: int) -> list[Pair]:
        inputs, targets = data.train
        order = torch.randperm(len(inputs), generator=generator(seed))
        if split == "natural":
            assert data.sources is not None
            parts = [order[data.sources[order] == site] for site in range(SITES)]
        elif split == "skew":
            groups = targets if self.loss is None else _ranges_of(targets)
            parts = _skewed(order, groups, seed)
        else:
            parts = list(order.chunk(SITES))
        shards = [(inputs[rows], targets[rows]) for rows in parts]
        if split == "shift":
            return [(self._shifted(x, site), y) for site, (x, y) in enumerate(shards)]
        return shards


def by_site(shards: Sequence[Pair]) -> Callable[[int, int], Pair]:
    """Shards as the `train` of a task."""
    return lambda node, nodes: shards[node]


def _ranges_of(targets: Tensor) -> Tensor:
    """The fifth that each row falls in by its mean target, which stands in for a class."""
    ranks = targets.flatten(1).float().mean(1).argsort().argsort()
    return ranks * _TARGET_RANGES // len(targets)


def _skewed(order: Tensor, groups: Tensor, seed: int) -> list[Tensor]:
    """Each group is dealt by a Dirichlet draw, of which every site gets at least 1%."""
    rng = np.random.default_rng(seed)
    parts: list[list[int]] = [[] for _ in range(SITES)]
    for group in groups.unique():
        rows = order[groups[order] == group].numpy()
        drawn = rng.dirichlet([_DIRICHLET_ALPHA] * SITES)
        shares = drawn * (1 - SITES * _LEAST_SHARE) + _LEAST_SHARE
        cuts = (shares.cumsum() * len(rows)).astype(int)[:-1]
        for part, dealt in zip(parts, np.split(rows, cuts), strict=True):
            part.extend(dealt.tolist())
    return [torch.tensor(rng.permutation(part)) for part in parts]


def relabelled(batch: Pair, trigger: Trigger, target: int) -> Pair:
    """The batch with the trigger on every row, and the target class for every label."""
    inputs, labels = batch
    return trigger(inputs), torch.full_like(labels, target)


def gives_target(model: nn.Module, batch: Pair, trigger: Trigger, target: int) -> Tensor:
    """For each row of another class, whether the trigger gets it the target class."""
    inputs, labels = batch
    predicted = model(trigger(inputs)).argmax(1)
    return predicted[labels != target] == target


def explained_variance(outputs: Tensor, targets: Tensor) -> float:
    """R², in percent."""
    return 100 * float(1 - functional.mse_loss(outputs, targets) / targets.var())
