"""`ward` beside `mean` and `oracle` on two of scikit-learn's tables, with a user's network."""

import json
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from common import arguments
from sklearn.datasets import load_breast_cancer, load_wine
from torch import Tensor, nn

import peerward

# With so few test rows and so many possible triggers, three seeds would say little.
SEEDS = range(211, 221)
KEYS = ("accuracy", "attack_success", "honest_refused", "hostile_refused")


def task_of(rows: Tensor, labels: Tensor) -> Any:
    rows, test = ((rows - rows.mean(0)) / rows.std(0)).float(), torch.arange(len(rows)) % 4 == 0
    columns, classes = rows.shape[1], int(labels.max()) + 1
    return peerward.classifier(
        lambda: nn.Sequential(nn.Linear(columns, 32), nn.ReLU(), nn.Linear(32, classes)),
        (rows[~test], labels[~test]),
        (rows[test], labels[test]),
    )


def breast_cancer() -> Any:
    return task_of(*map(torch.tensor, load_breast_cancer(return_X_y=True)))


def wine() -> Any:
    return task_of(*map(torch.tensor, load_wine(return_X_y=True)))


def summary(table: str, attack: str, rule: str, seed: int, **options: Any) -> dict[str, Any]:
    """`options` are the attack's."""
    settings = {
        "task": f"{Path(__file__).stem}:{table}",
        "graph": {"name": "complete", "nodes": 4},
        "attack": attack if attack == "none" else {"name": attack, "attackers": [3]} | options,
        "defence": rule,
        "training": {"rounds": 15, "epochs": 5, "lr": 0.01},
        "evaluate": {"every": 15},
        "transport": "memory",
        "checkpoints": False,
        "seed": seed,
    }
    with tempfile.TemporaryDirectory() as out:
        return peerward.run(settings, out, quiet=True)


def means(summaries: Sequence[dict[str, Any]]) -> dict[str, float]:
    known = (key for key in KEYS if summaries[0][key] is not None)
    return {key: round(statistics.fmean(each[key] for each in summaries), 1) for key in known}


if __name__ == "__main__":
    out, found = arguments(__doc__).out, {}
    for table in ("breast_cancer", "wine"):
        for attack in ("none", "columns", "logit-shift"):
            for rule in ("mean", "ward", "oracle")[: 2 if attack == "none" else 3]:
                name = f"{table}, {attack}, {rule}"
                found[name] = means([summary(table, attack, rule, seed) for seed in SEEDS])
                print(name, found[name], flush=True)
    (out / "ward_tables.json").write_text(json.dumps(found, indent=2))
