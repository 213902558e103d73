"""Tasks whose sites are all honest, and differ in size, schedule or data.

Most keep their optimiser from round to round, as a user's script does.
"""

import csv
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from sklearn.datasets import load_diabetes, load_digits, make_friedman1
from torch import Tensor, nn
from torch.optim import lr_scheduler

import peerward
from peerward.core.state import generator
from ward.jobs.base import Pair, by_site, explained_variance

DIGITS_TRAINED = 1500
LINE_ROUNDS = 18
REGIONS = 6
SITES = 4


def _network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 32), nn.ReLU(), nn.Linear(32, outputs))


def _standardised(values: Tensor) -> Tensor:
    return ((values - values.mean(0)) / values.std(0)).float()


def _digits() -> tuple[Pair, Pair]:
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=generator(0))
    train, test = order[:DIGITS_TRAINED], order[DIGITS_TRAINED:]
    scaled = pixels.float() / 16
    return (scaled[train], labels[train]), (scaled[test], labels[test])


def two_sizes(first: int, second: int) -> peerward.Task:
    """Digits at two sites, with these numbers of rows."""
    (inputs, labels), test = _digits()
    shards = [(inputs[:first], labels[:first]), (inputs[-second:], labels[-second:])]
    return peerward.Task(partial(_network, 64, 10), by_site(shards), test, keep_optimizer=True)


def noisy_labels(schedule: str, seed: int) -> peerward.Task:
    """Digits with 15% wrong labels, and a learning rate that falls by steps or by a cosine."""
    (inputs, labels), test = _digits()
    rng = generator(seed)
    is_wrong = torch.rand(len(labels), generator=rng) < 0.15
    others = (labels + torch.randint(1, 10, labels.shape, generator=rng)) % 10
    schedulers: dict[str, Callable[..., Any]] = {
        "step": partial(lr_scheduler.StepLR, step_size=6, gamma=0.1),
        "cosine": partial(lr_scheduler.CosineAnnealingLR, T_max=LINE_ROUNDS),
    }
    return peerward.Task(
        partial(_network, 64, 10),
        (inputs, torch.where(is_wrong, others, labels)),
        test,
        scheduler=schedulers[schedule],
        keep_optimizer=True,
    )


def _regression(inputs: int, train: Any, test: Pair) -> peerward.Task:
    return peerward.Task(
        partial(_network, inputs, 1),
        train,
        test,
        kind="regression",
        metrics={"utility": explained_variance},
        keep_optimizer=True,
    )


def target_ranges() -> peerward.Task:
    """Friedman's first regression. Each site holds one quarter of the targets, by size."""
    made = make_friedman1(2200, noise=1.0, random_state=0)
    inputs, targets = (_standardised(torch.tensor(each)) for each in made)
    quarters = targets[:1200].argsort().chunk(SITES)
    shards = [(inputs[rows], targets[rows]) for rows in quarters]
    return _regression(10, by_site(shards), (inputs[1200:], targets[1200:]))


def diabetes() -> peerward.Task:
    inputs, targets = (_standardised(torch.tensor(each)) for each in load_diabetes(return_X_y=True))
    is_test = torch.arange(len(targets)) % 4 == 0
    train = inputs[~is_test], targets[~is_test]
    return _regression(10, train, (inputs[is_test], targets[is_test]))


def few_columns(seed: int) -> peerward.Task:
    """Two classes and three columns, which sites of 2,000 rows learn in their first round."""
    rng = generator(seed)
    inputs = torch.randn(SITES * 2000 + 1000, 3, generator=rng)
    labels = (inputs.sum(1) + 0.5 * torch.randn(len(inputs), generator=rng) > 0.4).long()
    return peerward.classifier(
        lambda: nn.Sequential(_network(3, 32), nn.ReLU(), nn.Linear(32, 2)),
        (inputs[1000:], labels[1000:]),
        (inputs[:1000], labels[:1000]),
    )


def cox_loss(model: nn.Module, batch: Pair) -> Tensor:
    """The negative log of the partial likelihood, for each row. A target is (event, time)."""
    inputs, outcomes = batch
    order = outcomes[:, 1].argsort(descending=True)
    risks = model(inputs[order])[:, 0]
    return ((risks.logcumsumexp(0) - risks) * outcomes[order, 0]).mean()


def concordance(risks: Tensor, outcomes: Tensor) -> float:
    """Harrell's C-index, in percent."""
    events, times = outcomes.T
    is_comparable = (events[:, None] > 0) & (times[:, None] < times)
    agreement = (risks - risks.T).sign() / 2 + 0.5
    return 100 * float(agreement[is_comparable].mean())


def _read_rows(file: Path) -> Sequence[list[str]]:
    with file.open(newline="") as lines:
        return list(csv.reader(lines))[1:]


def survival(data: str) -> peerward.Task:
    """TCGA-BRCA's six regions, as FLamby splits them, with a linear Cox model."""
    folder = Path(data, "tcga-brca")
    fold_of = {patient: fold for patient, _, fold in _read_rows(folder / "train_test_split.csv")}
    rows = [row for row in _read_rows(folder / "brca.csv") if row[0] in fold_of]
    values = torch.tensor([[float(cell) for cell in row[1:]] for row in rows])
    inputs, outcomes = values[:, :-2], values[:, -2:]
    # The first column is the age. All the others are flags.
    inputs[:, 0] = _standardised(inputs[:, 0])

    def part(prefix: str) -> Pair:
        chosen = torch.tensor([fold_of[row[0]].startswith(prefix) for row in rows])
        return inputs[chosen], outcomes[chosen]

    return peerward.Task(
        partial(nn.Linear, inputs.shape[1], 1),
        by_site([part(f"train_{region}") for region in range(REGIONS)]),
        part("test"),
        cox_loss,
        metrics={"utility": concordance},
        keep_optimizer=True,
    )
