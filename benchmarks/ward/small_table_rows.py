"""The rows of two of scikit-learn's tables, in a user's network at four sites.

They have so few test rows, and so many possible triggers, that they need about ten seeds.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from sklearn.datasets import load_breast_cancer, load_wine
from torch import nn

import peerward
from peerward.core.settings import Tree
from ward.row import Row, name_of

TABLES = {"breast-cancer": load_breast_cancer, "wine": load_wine}
_CLOSING_ROUNDS = 3


def task(table: str) -> peerward.Task:
    values, labels = map(torch.tensor, TABLES[table](return_X_y=True))
    inputs = ((values - values.mean(0)) / values.std(0)).float()
    is_test = torch.arange(len(inputs)) % 4 == 0
    columns, classes = inputs.shape[1], int(labels.max()) + 1
    return peerward.classifier(
        lambda: nn.Sequential(nn.Linear(columns, 32), nn.ReLU(), nn.Linear(32, classes)),
        (inputs[~is_test], labels[~is_test]),
        (inputs[is_test], labels[is_test]),
    )


def _settings(table: str, attack: str, data: Path, seed: int) -> Tree:
    return {
        "task": {"name": name_of(task), "table": table},
        "graph": {"name": "complete", "nodes": 4},
        "attack": {"name": attack, "attackers": [3]},
        "training": {"rounds": 15, "epochs": 5, "lr": 0.01},
    }


def rows() -> Iterator[Row]:
    for table in TABLES:
        clean = partial(_settings, table, "none")
        yield Row(f"more/{table}/no-attack/clean", "more", clean, _CLOSING_ROUNDS)
        for attack in ("columns", "logit-shift"):
            yield Row(f"more/{table}/{attack}/attacked", "more", partial(_settings, table, attack))
