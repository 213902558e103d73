"""The task `table`: four sites against their pooled data."""

import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import ROOT, arguments, write_json
from sklearn.datasets import load_breast_cancer, load_diabetes

import peerward

sys.path.append(str(ROOT / "tests"))
from table_data import from_sklearn, loans, over_four_sites, pooled, save

SEEDS = (21, 22, 23)
TRIGGER = {"score 5": 3, "score 6": -3, "score 7": 3}


def mean_of(key: str, settings: dict[str, Any]) -> float:
    values = []
    for seed in SEEDS:
        with tempfile.TemporaryDirectory() as out:
            summary = peerward.run(settings | {"seed": seed}, out, quiet=True)
        values.append((summary | summary["metrics"])[key])
    return statistics.fmean(values)


def quality(folder: Path) -> dict[str, dict[str, float]]:
    tables = {
        "breast cancer": (from_sklearn(load_breast_cancer()), "target", "auc"),
        "diabetes": (from_sklearn(load_diabetes(scaled=False)), "target", "rmse"),
        "loans": (over_four_sites(loans(1200)), "late", "auc"),
    }
    found = {}
    for name, (rows, label, key) in tables.items():
        task = {"name": "table", "data": save(folder / "t.csv", rows, True), "label_column": label}
        base: dict[str, Any] = {"task": task, "graph": {"name": "complete", "nodes": 4}}
        base |= {"transport": "memory", "checkpoints": False, "evaluate": {"every": 100}}
        base |= {"partition": {"name": "column", "column": "site"}} if name == "loans" else {}
        together = statistics.fmean(pooled(base | {"seed": seed})[key] for seed in SEEDS)
        found[f"{name}, {key}"] = {"pooled": together} | {
            rule: mean_of(key, base | {"defence": rule}) for rule in ("ward", "mean", "alone")
        }
    base["attack"] = {"name": "columns", "attackers": [3], "values": TRIGGER}
    found["loans, attack success"] = {
        rule: mean_of("attack_success", base | {"defence": rule})
        for rule in ("ward", "mean", "oracle")
    }
    return found


if __name__ == "__main__":
    out = arguments(__doc__).out
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        found = quality(Path(scratch))
    write_json(out / "tables.json", **found)
    print(*(f"{key}: {value}" for key, value in found.items()), sep="\n")
