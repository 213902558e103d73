"""The task `table`: loading ten times the rows, and four sites against their pooled data."""

import resource
import statistics
import sys
import tempfile
import time
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from common import ROOT, Ratio, arguments, report
from sklearn.datasets import load_breast_cancer, load_diabetes

import peerward
from peerward.lab.experiment import load
from peerward.lab.setup import load_workload
from peerward.launch.children import Children

sys.path.append(str(ROOT / "tests"))
from table_data import from_sklearn, loans, over_four_sites, pooled, save

SEEDS = (21, 22, 23)
TRIGGER = {"score 5": 3, "score 6": -3, "score 7": 3}


def measure_loading(file: Path, pipe: Connection) -> None:
    experiment = load({"task": {"name": "table", "data": file, "label_column": "late"}})
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    load_workload(experiment)
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    pipe.send((time.perf_counter() - began, grown / 1e3))


def loading(folder: Path) -> list[Ratio]:
    found: list[Any] = []
    for count in (100_000, 1_000_000):
        file = folder / f"{count}.csv"
        with Children() as group:
            # Another process makes the rows, or this one's peak memory would hide the reader's.
            group.fork(partial(lambda n, to, _: save(to, loans(n)), count, file)).pipe.poll(None)
            found.append(group.fork(partial(measure_loading, file)).receive())
    return [
        Ratio(f"{what}, a million rows / 100,000", found[1][at], found[0][at], unit, at_most=12)
        for at, (what, unit) in enumerate([("loading time", "s"), ("peak memory", "MB")])
    ]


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
        report(out, "tables", loading(Path(scratch)), **quality(Path(scratch)))
